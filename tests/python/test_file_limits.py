"""A case file cannot lead elsewhere or ask for too much, and sizes have the stated limits."""

import resource
import subprocess

import h5py
import pytest
from dumps import assert_refused, tensor

from seamcheck.core.library import program


def test_a_file_cannot_lead_to_another(check, tmp_path):
    q = tensor("inputs/q")
    other, raw = tmp_path / "other.h5", tmp_path / "raw.bin"
    with h5py.File(other, "w") as file:
        file["q"] = q
    q.tofile(raw)
    virtual = h5py.VirtualLayout(q.shape, q.dtype)
    virtual[:] = h5py.VirtualSource(other, "q", q.shape)
    edits = {
        "external link": lambda f: f.update({"inputs/q": h5py.ExternalLink(other, "q")}),
        "virtual dataset": lambda f: f.create_virtual_dataset("inputs/q", virtual),
        "external storage": lambda f: f.create_dataset("inputs/q", q.shape, "f4", external=raw),
    }
    for words, edit in edits.items():
        assert_refused(check(arrays={"inputs/q": None}, edit=edit), words)


def test_links_within_the_file(check):
    def link(target):
        return lambda file: file.update({"inputs/q": h5py.SoftLink(target)})

    arrays = {"inputs/q": None, "saved/query": tensor("inputs/q")}
    assert check(arrays=arrays, edit=link("/saved/query"))[0] == 0
    assert_refused(check(arrays=arrays, edit=link("/inputs/q")), "loops")
    assert_refused(check(edit=lambda file: file.update({"inputs/again": file["/"]})), "again")


def test_a_small_file_cannot_ask_for_much_memory(check):
    def claim(shape, **storage):
        return lambda file: file.create_dataset("inputs/q", shape, "f4", **storage)

    without_q = {"inputs/q": None}
    assert_refused(check(arrays=without_q, edit=claim((2**40, 4, 8), chunks=True)), "GiB")
    huge_chunks = claim((18, 4, 8), maxshape=(None, 4, 8), chunks=(2**24, 4, 8))
    assert_refused(check(arrays=without_q, edit=huge_chunks), "chunks")


def test_a_small_file_cannot_ask_for_much_work(check):
    def tiny_chunks(file):
        file.create_dataset("inputs/q", (2**17, 4, 8), "f4", chunks=(1, 1, 1))

    def twice_compressed(file):
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL)
        file.create_dataset("inputs/q", data=tensor("inputs/q"), compression="gzip", dcpl=creation)

    def one_string_many_times(file):
        unwritten = file.create_dataset("text", (), f"S{2**25}")
        file.update({f"text{i}": unwritten for i in range(1000)})

    def a_web_of_links(file):
        group = file.create_group("web")
        for i in range(600):
            group[f"link{i}"] = group

    assert_refused(check(arrays={"inputs/q": None}, edit=tiny_chunks), "larger ones")
    assert_refused(check(arrays={"inputs/q": None}, edit=twice_compressed), "compress it once")
    assert_refused(check(edit=one_string_many_times), "256 MiB")
    assert_refused(check(edit=a_web_of_links), "groups and datasets")


def run(descriptor, *flags, **options):
    command = [program(), "run", "--backend=cpu", "--case", descriptor, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("descriptor", "words"),
    [
        ("attention lens=100000000", "--max-memory"),
        ("roll lens=1000000000x2", "limit of 1073741824"),
        ("roll lens=1x16777217", "16777216 sequences"),
        ("roll lens=0x100000 cp=4096", "--max-memory"),
        ("attention lens=1 lens_k=1000000000 d=1", "--max-memory"),
        ("roll cp=4097", "to 4096"),
        ("roll cp=128 sp=64", "4096 ranks"),
        ("attention hq=4096 hkv=1 d=8192", "16777216 elements"),
    ],
)
def test_a_size_past_a_limit_is_refused_before_memory_is_taken(descriptor, words):
    def leave_little_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2**26, 2**26))

    assert_refused(run(descriptor, preexec_fn=leave_little_memory), words)


def test_the_flag_moves_the_memory_limit():
    assert_refused(run("roll lens=20000", "--max-memory=0.001"), "--max-memory")
    assert run("roll lens=20000", "--max-memory=0.002")[0] == 0


def test_a_million_tokens_on_1024_ranks_are_within_the_limits():
    code, text = run("roll lens=1048576 cp=1024")
    assert code == 0, text


def test_a_rings_tables_take_what_is_stated_or_are_declined():
    def peak_kib(op):
        # `time` is small, whereas a child of this process would start with its size.
        case = f"--case={op} lens=0x1000,128 cp=64"
        command = ["time", "--format=%M", program(), "run", "--backend=cpu", case]
        return int(subprocess.run(command, capture_output=True, check=True).stderr)

    tables = 160 * 1001 * 64 * 64 / 1024
    assert peak_kib("attention d=8 scheme=ring") < peak_kib("conv1d c=8") + tables + 50_000

    case = "--case=attention d=8 lens=0x4000,512 cp=256"
    done = subprocess.run([program(), "run", "--backend=cpu", case], capture_output=True, text=True)
    assert done.returncode == 2 and "would not fit in memory" in done.stdout, done.stdout
