"""Errors and warnings. Each error is an `XBackendError` and also the built-in that fits."""


class XBackendError(Exception):
    """Base of every error that xbackend raises."""


class ArgumentError(XBackendError, ValueError):
    """An argument has a wrong value or shape."""


class UnsupportedTypeError(XBackendError, TypeError):
    """An argument is of a type that the operation cannot take."""


class ReadOnlyError(XBackendError, AttributeError):
    """An attribute is set that cannot change."""


class BackendMissingError(XBackendError, ModuleNotFoundError):
    """A framework is not installed."""


class BackendBrokenError(XBackendError, ImportError):
    """A framework is installed but fails to import."""


class DeviceError(XBackendError, ValueError, RuntimeError):
    """A device is misnamed, absent, or not the one that the other operands are on."""


class StateError(XBackendError, ValueError):
    """Names or shapes of a state do not fit the model."""


class CheckpointError(XBackendError, ValueError, OSError):
    """A checkpoint cannot be written, or is no whole file of a format that can be read."""


class CheckpointMissingError(CheckpointError, FileNotFoundError):
    """There is no file at a checkpoint's path."""


class LanguageModelError(XBackendError, ValueError, OSError):
    """A language model's file cannot be read, or is no whole ARPA file."""


class LanguageModelMissingError(LanguageModelError, FileNotFoundError):
    """There is no file at a language model's path."""


class TooLargeError(XBackendError, MemoryError):
    """A problem needs more memory than there is."""


class KernelError(XBackendError, RuntimeError):
    """A kernel cannot be built or run, or cannot do what autograd asks of it."""


class TrainingError(XBackendError, RuntimeError):
    """Training cannot start or go on."""


class SlowPathWarning(UserWarning):
    """A fast kernel is unavailable, and a correct but slower one runs in its place."""


class InfeasibleTargetWarning(UserWarning):
    """A CTC target needs more frames than its utterance has."""


class SettingsWarning(UserWarning):
    """A checkpoint was made with other settings than those it is loaded into."""
