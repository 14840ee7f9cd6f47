import pytest
from jobs import Job
from watching import Script


@pytest.fixture
def start(tmp_path):
    """Starts misbehaving.py, and kills whatever a failing test leaves of it."""
    scripts = []

    def start(*args, folder="job", **options):
        scripts.append(Script(tmp_path / folder, *args, **options))
        return scripts[-1]

    yield start
    for script in scripts:
        script.kill()


@pytest.fixture(scope="session")
def open_job(tmp_path_factory):
    jobs = {}

    def open_job(backend, replicas, mpi=False):
        key = backend, replicas, mpi
        if key in jobs and jobs[key].broken:
            jobs.pop(key).close()
        if key not in jobs:
            jobs[key] = Job(tmp_path_factory.mktemp("job"), *key)
        return jobs[key]

    yield open_job
    for job in jobs.values():
        job.close()


def _layouts(*layouts):
    return [
        pytest.param(each, marks=getattr(pytest.mark, each[0]), id="-".join(map(str, each)))
        for each in layouts
    ]


_SINGLE = [("chainer", 1), ("pytorch", 1)]
_PAIRS_OF_RANKS = [("pytorch", 2), ("chainer", 2, "mpi")]
_PAIRS = [("chainer", 2), *_PAIRS_OF_RANKS]
_MORE = [("chainer", 3), ("chainer", 4), ("pytorch", 3), ("pytorch", 4)]


@pytest.fixture(params=_layouts(*_SINGLE, *_PAIRS, *_MORE))
def job(request, open_job):
    """One to four replicas."""
    return open_job(*request.param)


@pytest.fixture(params=_layouts(*_PAIRS))
def pair(request, open_job):
    """Two replicas."""
    return open_job(*request.param)


@pytest.fixture(params=_layouts(*_PAIRS_OF_RANKS))
def ranks(request, open_job):
    """Two replicas in two processes."""
    return open_job(*request.param)
