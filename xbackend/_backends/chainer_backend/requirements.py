"""The part of the removed `pkg_resources` that `chainer.testing` uses."""

from importlib import metadata


class ResolutionError(Exception):
    pass


class WorkingSet:
    def require(self, *requirements: str) -> None:
        # Only tests call this, and pytest brings `packaging` along.
        from packaging.requirements import Requirement

        for text in requirements:
            requirement = Requirement(text)
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                raise ResolutionError(text) from None
            if not requirement.specifier.contains(version, prereleases=True):
                raise ResolutionError(text)
