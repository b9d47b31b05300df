"""Comparing what two cells printed."""

import io
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest

from repromatrix.compare.comparer import FAST
from repromatrix.compare.records import compare
from repromatrix.store.records import Controls, Records, read_records
from repromatrix.store.series import append_text


def records_of(text, name, dtype):
    written = io.BytesIO()
    append_text(written, name, name, dtype, text)
    with tempfile.NamedTemporaryFile() as file:  # its mapping outlives its name
        Path(file.name).write_bytes(written.getvalue())
        return read_records(Path(file.name))


def judge(ours, theirs, tolerance=None, fast=None, plain=(), name="stdout", dtype="printed"):
    """`fast` and `plain` are what control runs of the reference printed."""
    first = records_of(theirs, name, dtype)
    controls = Controls(
        first,
        ((FAST, records_of(fast, name, dtype)),) if fast else (),
        tuple(records_of(text, name, dtype) for text in plain),
    )
    return compare(records_of(ours, name, dtype), Records(first.series, True, controls), tolerance)


@pytest.mark.parametrize("dtype", ["printed", "numbers"])
@pytest.mark.parametrize(
    ("ours", "theirs", "fast"),
    [
        (
            "2026-01-02 10:11:12,345 INFO",
            "2026-01-03 09:00:01,002 INFO",
            "2014-07-24 01:36:42,911 INFO",
        ),
        ("Mon Jan  5 10:11:12 2026", "Tue Jan  6 01:02:03 2026", "Sun Jul 27 17:38:44 2014"),
        ("I0105 10:11:12.5 go", "I0106 10:11:13.7 go", "I0727 02:48:01.1 go"),
        ("12/30/26 9:59 PM", "12/31/26 1:02 AM", "07/21/15 5:39 PM"),
        ("at 1798274810.123456", "at 1798274999.7654", "at 1437010012.25"),
        ("run_20261230_101112", "run_20261231_091112", "run_20150721_014753"),
        ("done in 1m 3s", "done in 1.2s", "done in 35m 32s"),
        ("done in 1.2s", "done in 1m 3s", "done in 31h 5m 51s"),
        ("in 12.50 seconds", "in 980 ms", "in 1741.46 seconds"),
        ("0m 2.1s", "0m 1.0s", "29m 37.0s"),
        ("246.5k tok/s", "5.0M tok/s", "2.8k tok/s"),
        ("took 0.4", "took 0.0", "took 21.7"),
        ("took 0:00:01.25", "took 0:00:03.5", "took 1:43:39.5"),
        ("1,234.5 samples/s", "998.1 samples/s", "0.6 samples/s"),
        ("998 samples/s", "1,234 samples/s", "1 samples/s"),
        ("Time 0.512 ( 0.498)", "Time 0.612 ( 0.555)", "Time 1087.524 (986.235)"),
        ("{'t': array([0.1, 0.2])}", "{'t': array([0.3, 0.4])}", "{'t': array([533.1, 710.8])}"),
        ("<cell>/tmp/tmpab12/x.pt", "<cell>/tmp/tmpzzzz/x.pt", "<cell>/tmp/tmp_9k/x.pt"),
        ("<Net at 0x7f3a2c1b0d90>", "<Net at 0x55d0c0ffee00>", "<Net at 0x55d0c0aa1e00>"),
        (
            "1/2 [=>..] - ETA: 3s\r2/2 [====] - 1s 9ms/step",
            "2/2 [====] - 2s 20ms/step",
            "1/2 [=>..] - ETA: 30:00\r2/2 [====] - 3554s 36s/step",
        ),
    ],
)
def test_what_moves_with_the_clock_is_left_out_and_its_neighbours_are_not(
    ours, theirs, fast, dtype
):
    for line in ("{} loss X", "0.5 X {}", "{} X"):
        texts = [line.format(text) for text in (ours, theirs, fast)]
        if "\r" in ours and not line.startswith("{}"):
            continue
        same = [text.replace("X", "0.52") for text in texts]
        assert judge(same[0], same[1], fast=same[2], dtype=dtype).verdict == "identical"
        changed = texts[0].replace("X", "0.74")
        assert judge(changed, same[1], fast=same[2], dtype=dtype).verdict == "diverged"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            " 40%|##  | 2/5 [00:01<00:02]\r100%|####| 5/5 [00:02<00:00]\nok",
            "100%|####| 5/5 [00:09<00:00]\nok",
        ),
        (
            "100%|###| 5/5 [00:01<00:00, 5it/s, loss=0.3]",
            "100%|###| 5/5 [01:02<00:00, 2.1s/it, loss=0.3]",
        ),
        ("\r 2it [00:01, 2it/s]step 3 done\n", "\r 1it [00:00, ?it/s]step 3 done\n"),
        (
            "\ra: 0it [00:00, ?it/s]\n\rb: 1it [00:00, ?it/s]\x1b[A\n\r   \x1b[A"
            "\ra: 1it [00:00, ?it/s]\n",
            "\ra: 0it [00:00, ?it/s]\n\rb: 1it [00:00, ?it/s]\x1b[A"
            "\n\rb: 7it [00:01, ?it/s]\x1b[A\n\r   \x1b[A\ra: 1it [00:02, ?it/s]\n",
        ),
        ("[np.float64(0.25)]", "[0.25]"),
        ("tensor([1.], device='cuda:0')", "tensor([1.])"),
        ("tensor([1.],\n    device='cuda:0')\nok", "tensor([1.])\nok"),
        ("[np.str_('a'), np.True_]", "['a', True]"),
        ("step 1\rstep 9", "step 2\rstep 9"),
        ("torch <version 2.5.1>", "torch <version 2.6.0+cpu>"),
        ("needs <version 2.5.1>", "needs 2.5.1"),
        ("<environment>/lib/python3.9/x.py", "<environment>/lib/python3.12/x.py"),
        ("step <pid 4711> of <pid 4712>", "step 4711 of <pid 99999>"),
    ],
)
def test_how_something_is_drawn_or_spelled_needs_no_control_run(ours, theirs):
    assert judge(ours, theirs).verdict == "identical"


@pytest.mark.parametrize(
    ("ours", "theirs", "name", "differs"),
    [
        ("on cuda:0, acc 0.9", "on cpu, accuracy 0.9", "stdout", False),
        ("hello\nacc 0.9", "acc 0.9\nbye", "stdout", False),
        ("lib 1.2.3 at /a/b7/c.py:12: 0.9", "lib 1.3.0 at /a/b8/c.py:40: 0.9", "stdout", False),
        ("WARNING: gone in 5.0\nacc 0.9", "acc 0.9", "stdout", False),
        ("acc 0.9\nloss 0.1", "loss 0.1\nacc 0.9", "stdout", False),
        ("acc None", "acc 0.9", "stdout", True),
        ("found 3 outliers\nacc 0.9", "acc 0.9", "stdout", True),
        ("labels [0 1 2]", "labels [0 1]", "stdout", True),
        ("shape 3x224x224", "shape 3x224x112", "stdout", True),
        ("32.1dB", "32.9dB", "stdout", True),
        ("W = 2.31 b = 0.5", "W = 1.98 b = 0.5", "stdout", True),
        ("10:11:12 - WARNING - acc 0.70", "10:11:12 - WARNING - acc 0.91", "stderr", True),
        ("loss 0.41 [11:05:00] saved", "loss 0.52 [11:05:00] saved", "stdout", True),
        ("3/10 [===>...] - loss: 0.4", "3/10 [===>...] - loss: 0.8", "stdout", True),
        ("counts 0:50 1:48", "counts 0:50 1:35", "stdout", True),
        ("mean trip 0:12:34", "mean trip 0:15:00", "stdout", True),
        ("md5 3f2a9c01", "md5 b7e2d014", "stdout", True),
        ("saved loss_0.41.pt", "saved loss_0.52.pt", "stdout", True),
        ("[12/31/26 10:11:13] step 1", "step 1", "stdout", False),
        ("lr 0.0001", "lr 0.0002", "stdout", True),
        ("[120. 301.]", "[120. 302.]", "stdout", True),
        ("p 2.1e-15", "p 3.4e-9", "stdout", True),
        ("mse 1,234,567.89", "mse 1,234,568.14", "stdout", False),
        ("[10:11:13] step 1 at 0.5", "step 1 at 0.5", "stdout", False),
        ("fold 1 at 0.8\nfold 0 at 0.9", "fold 0 at 0.9\nfold 1 at 0.8", "stdout", False),
        ("(1+2j)", "(1-2j)", "stdout", True),
        ("loss 0.31\rdone", "loss 0.52\rdone", "stdout", True),
        ("loaded in 0.5 s\nacc 0.9", "acc 0.9", "stderr", False),
        ("using 4 threads\nacc 0.9", "found 2 cards\nacc 0.9", "stderr", False),
        ("acc 0.9", "acc 0.9\nval loss 0.3", "stderr", True),
        ("step 1 at 0.9\nstep 2 at 0.9", "step 1 at 0.9", "stderr", True),
        ("WARNING:root:loss 0.5", "WARNING:root:loss 0.7", "stderr", True),
    ],
)
def test_with_no_key_only_numbers_count(ours, theirs, name, differs):
    assert judge(ours, theirs, name=name, dtype="numbers").differs is differs


@pytest.mark.parametrize("seed", range(5))
def test_a_wobble_excuses_its_own_size_and_no_more(seed):
    draw = random.Random(seed).gauss

    def run(shift=0.0):
        return "\n".join(f"step {n} loss {draw(1 + shift, 1e-4) / n} lr 0.1" for n in range(1, 200))

    controls = {"fast": run(), "plain": [run() for _ in range(4)]}
    assert judge(run(), run(), **controls).verdict == "within"
    assert judge(run(0.003), run(), **controls).verdict == "diverged"
    assert judge(run().replace("lr 0.1", "lr 0.10001"), run(), **controls).verdict == "diverged"


@pytest.mark.parametrize(
    ("ours", "theirs", "fast"),
    [
        ("loss 0.31", "loss 0.25", "loss 0.93"),
        ("loss 0.016870", "loss 0.002055", "loss 0.610000"),
        (
            "step 1 loss 3\nstep 2 loss 2",
            "step 1 loss 3\nstep 2 loss 2\nstep 3 loss 1",
            "step 1 loss 3",
        ),
        ("eval 0.71", "eval 0.93", "eval 0.12\neval 0.55\neval 0.93"),
    ],
)
@pytest.mark.parametrize("plain_runs", [0, 2])
def test_a_time_limit_that_only_the_fast_run_meets_hides_nothing(ours, theirs, fast, plain_runs):
    assert judge(ours, theirs, fast=fast, plain=[theirs] * plain_runs).differs


def test_racing_lines_are_paired_by_the_column_that_names_them():
    def run(order, shift=0):
        return "\n".join(f"[{n}/4] fold {i} at {0.8 + i / 9 + shift}" for n, i in enumerate(order))

    controls = {"fast": run([1, 0, 3, 2]), "plain": [run([3, 1, 0, 2]), run([2, 3, 1, 0])]}
    assert not judge(run([3, 2, 1, 0]), run([0, 1, 2, 3]), **controls).differs
    assert judge(run([3, 2, 1, 0], 0.01), run([0, 1, 2, 3]), **controls).differs


def test_results_have_names_of_their_own_and_a_label_has_no_size():
    ours = "train: acc 0.8\ntest: acc 0.6\nsvm 0.5 0.2\nclass 7"
    theirs = "train: acc 0.4\ntest: acc 0.3\nsvm 0.25 0.1\nclass 3"
    assert judge(ours, theirs).past_tolerance == {
        "stdout: train acc": 1,
        "stdout: test acc": 1,
        "stdout: svm": 1,
        "stdout: svm #": 1,
        "stdout: class": "text: 7",
    }


@pytest.mark.parametrize("seed", range(20))
def test_any_two_texts_can_be_compared_and_a_text_equals_itself(seed):
    pieces = ["0", "1.5", "-2e-3", "1e999", "nan", "10:11:12", "x7", "<pid 12>", "ms", "loss"]
    pieces += [*"[],:  \n\n\r\0\u00e9\u0663", "\x1b[A", "9%|#| 1/2 [00:01]"]
    chance = random.Random(seed)
    for _ in range(15):
        a, b, fast, plain = (
            "".join(chance.choices(pieces, k=chance.randrange(25))) for _ in range(4)
        )
        dtype = chance.choice(["printed", "numbers"])
        judge(a, b, fast=fast, plain=[plain], name="stderr", dtype=dtype)
        assert not judge(a + "\n", a, fast=fast, dtype=dtype).differs


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance", "past"),
    [
        ("accuracy 0.69", "accuracy 0.7433333333333333", None, True),
        ("accuracy 0.69", "accuracy 0.7433333333333333", 0.1, False),
        ("accuracy 0.5", "accuracy 0.6", None, True),
        ("accuracy 0.7", "accuracy 0.743", None, True),
        ("loss 0.1234", "loss 0.1235", None, False),
        ("loss 0.1234", "loss 0.1235", 0, True),
        ("loss 0.1234", "loss 0.1236", None, True),
        ("loss 0.1235", "loss 0.123457", None, False),
        ("loss 0.30000001192092896", "loss 0.30000004172325134", None, False),
        ("loss=1.0e-3", "loss=0.001", 0, False),
        ("loss 0.25", "loss -0.25", None, True),
        ("loss nan", "loss 0.25", 1e9, True),
        ("correct 1000001", "correct 1000002", None, True),
        ("correct 1000001", "correct 1000002", 1e-4, True),
        ("correct 1000001", "correct 1000002", {"stdout": 1e-4}, False),
        ("id 90071992547409921", "id 90071992547409922", None, True),
        ("2530917012.25\n0.45", "2530917012.25\n0.91", None, True),
        ("[2530917012.25 1530917012.25 0.45]", "[2530917012.25 1530917012.25 0.46]", None, True),
        ("loss 0.012", "loss 0.013", None, True),
        ("lr 1e-08", "lr 1e-07", None, True),
        ("residual 1.23e-16", "residual 4.56e-16", None, False),
        ("p 1.2e-50", "p 4.5e-60", None, True),
        ("crc 0xdeadbeef", "crc 0xdeadbeee", None, True),
        ("10 samples in 2s, 5 sets", "10 samples in 3s, 6 sets", None, True),
        ("step 3 loss 0.5 time 1.2 acc 0.9", "step 3 loss 0.5 time 1.9 acc 0.1", None, True),
        ("2/2 [====] - 1s - loss: 0.31", "2/2 [====] - 1s - loss: 0.52", None, True),
        ("label: cat and dog", "label: cat anddog", None, True),
        ("Hello , world .", "Hello, world.", None, True),
        ("| a | 0.5 |\n|-----|", "|  a  |  0.50 |\n|--------|", None, False),
        ("label: cat", "label: dog", 1e9, True),
        ("one\ntwo", "one", None, True),
        ("a   b\r\n\n\x1b[31mc\x1b[0m", "a b\nc", 0, False),
    ],
)
def test_numbers_are_numbers_and_words_are_words(ours, theirs, tolerance, past):
    assert bool(judge(ours, theirs, tolerance).lines) is past


@pytest.mark.parametrize(
    "text",
    [
        "acc X% | val loss 0.3",
        "| model | 91% | X |",
        "errors: [] 100% of X",
        "mean=X min=0.1",
        "mean X min 0.1",
        "loss=X tokens/sec=1200",
        "mAP: X FPS: 30",
        "ndcg X hr@10 0.3",
        "psnr X ms-ssim 0.9",
        "mean X s.d. 0.1",
        "loss X ms/batch 12.1",
        "duration_mse: X",
        "time_steps=X",
        "eta=X",
        "took 3 seconds: X",
        "time: 1.2 secs X",
        "/tmp/a|X",
        "100%|#####| 5/5 [00:01<00:00, 5it/s, loss=X]",
        "[(100000000, X), (200000000, 0.5)]",
        "after 1.0e9 tokens [X 0.5]",
        "1.0e+08 X\n2.0e+08 0.5",
    ],
)
def test_a_result_beside_what_looks_like_noise_or_beside_a_count_is_compared(text):
    assert judge(text.replace("X", "0.52"), text.replace("X", "0.74"), None).lines


@pytest.mark.parametrize("seed", range(5))
def test_a_printed_array_may_wrap_elsewhere_and_have_noise_but_no_wrong_element(seed):
    a, b = np.random.RandomState(seed).normal(size=(2, 30, 30)).astype("f4")
    theirs, ours = a @ b, a[:, :9] @ b[:9] + a[:, 9:] @ b[9:]
    narrow = np.array2string(ours, max_line_width=50)
    assert judge(f"logits: {narrow}", f"logits: {theirs}", None).lines == ()
    ours[20, 3] += 0.1
    assert judge(f"logits: {ours}", f"logits: {theirs}", None).lines


def test_the_first_lines_that_differ_are_kept_with_their_numbers():
    lines = [f"step {n} loss {n}.5" for n in range(9)]
    found = judge("\n".join(lines[:4] + [f"{s}1" for s in lines[4:]]), "\n".join(lines), None)
    assert [(line.line, line.reference, line.cell) for line in found.lines] == [
        (n + 1, f"step {n} loss {n}.5", f"step {n} loss {n}.51") for n in (4, 5, 6)
    ]


def test_each_result_past_tolerance_is_named_even_beside_a_long_series():
    def run(scale, accuracy):
        steps = (f"step {n} train loss {scale / n:.6f}" for n in range(1, 3000))
        return "\n".join([*steps, str([scale * n for n in range(1, 500)]), f"acc {accuracy}"])

    past = judge(run(1.5, 0.505), run(1.0, 0.5)).past_tolerance
    assert past.keys() == {
        "stdout: step # train loss",
        "stdout: line 3000, number 1",
        "stdout: acc",
    }
    assert past["stdout: acc"] == pytest.approx(0.01)


@pytest.mark.parametrize("seed", range(5))
def test_a_result_that_wobbles_only_now_and_then_is_judged_with_its_series(seed):
    chance = random.Random(seed)

    def run(shift=0):
        counts = (9000 + shift + (chance.random() < 0.15) * 3 for _ in range(100))
        return "\n".join(f"correct {count} of 10000" for count in counts)

    controls = {"fast": run(), "plain": [run() for _ in range(4)]}
    assert judge(run(), run(), **controls).verdict == "within"
    assert judge(run(90), run(), **controls).verdict == "diverged"


def test_an_infinity_beside_a_wobble_is_a_divergence_and_raises_no_warning():
    found = judge("0.52 inf", "0.50 2.5", plain=["0.51 2.5"])
    assert (found.verdict, found.rel_l2) == ("diverged", None)


def test_a_long_line_is_shown_where_it_goes_on():
    (line,) = judge("word " * 50 + "and more", "word " * 49 + "word").lines
    assert line.cell.endswith("and more")


@pytest.mark.parametrize(("loss", "verdict"), [("0.25", "identical"), ("0.75", "diverged")])
def test_a_very_long_line_with_one_more_code_is_paired_from_both_ends(loss, verdict):
    row = " ".join(f"{n}.5" for n in range(400))
    found = judge(f"{row} on cuda:0 loss {loss}", f"{row} loss 0.25", dtype="numbers")
    assert found.verdict == verdict


def test_unrelated_notices_in_the_same_place_of_a_log_are_not_compared():
    ours, theirs = "Using 8 workers\nloss 0.25", "Found 2 devices\nloss 0.25"
    assert judge(ours, theirs, name="stderr", dtype="numbers").verdict == "identical"
    assert judge(ours, theirs, name="stdout", dtype="numbers").verdict == "diverged"
