"""Files that are put together by hand, to declare what no framework would write."""

import io
import json
import pickle
import zipfile
import zlib

from numpy.lib import format as npy


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def opcodes(value):
    """Those that push `value`, without touching the memo."""
    pickler = pickle.Pickler(content := io.BytesIO(), 2)
    pickler.fast = True
    pickler.dump(value)
    return content.getvalue()[2:-1]


def call(function, *arguments):
    module, _, name = function.rpartition(".")
    return f"c{module}\n{name}\n(".encode() + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE


def tensor(shape, strides, offset=0):
    """A view of the six floats that `torch_file` holds."""
    identity = [opcodes("storage"), b"ctorch\nFloatStorage\n", *map(opcodes, ("0", "cpu", 6))]
    storage = pickle.MARK + b"".join(identity) + pickle.TUPLE + pickle.BINPERSID
    view = map(opcodes, (offset, shape, strides, False, {}))
    return call("torch._utils._rebuild_tensor_v2", storage, *view)


def torch_file(*entries):
    """A state dict of a sound `bias`, and of further keys and values."""
    items = b"".join([opcodes("bias"), tensor((3,), (1,)), *entries])
    index = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP
    return zipped({"archive/data.pkl": index, "archive/data/0": bytes(24)})


def npy_member(shape, dtype="<f4", size=0):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(content := io.BytesIO(), header)
    return content.getvalue() + bytes(size)


def safetensors_file(shape, dtype="F32", size=0, name="bias"):
    header = json.dumps({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(size)


def _parts(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def manifest_of(path):
    return json.loads(_parts(path)[0]["__metadata__"]["xbackend.manifest"])


def with_manifest(path, manifest):
    """One of xbackend's files with another manifest, under a right checksum."""
    (header, data), text = _parts(path), json.dumps(manifest)
    checksum = f"{zlib.crc32(text.encode()):08x}"
    header["__metadata__"] |= {"xbackend.manifest": text, "xbackend.checksum": checksum}
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def rewrite(path, content):
    """Some file systems flush a file that is overwritten, which is slow in a loop."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)
