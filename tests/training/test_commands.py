import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from minitp.cli import training
from minitp.model.files import Files
from minitp.training import loop, running
from minitp.training.data import Codec
from tests.helpers import agent_store, as_under_torchrun
from tests.model.common import their_model
from tests.training.common import arguments, assert_same_losses, edit_json, job

TEXT = "Größe, 宽度, ширина: 🙂\n\nsplit them all\n" * 3
SEVERAL_COMMANDS = """
import json, sys
from minitp import cli

codes = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        cli.main()
    except SystemExit as exit:
        codes.append(exit.code)
sys.exit(codes != [1, 0, 0])
"""
STOPS_AND_RESUMES = """
import contextlib, io
from unittest import mock
from minitp import cli
from minitp.training import loop

def stop(loss, step, saved):
    if step == 12:
        raise loop.SharedFailure("stopped")
    return loss

with contextlib.suppress(SystemExit), mock.patch.object(loop, "_finite", stop):
    cli.main()
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as out:
    cli.main()
print(" ".join(out.getvalue().split()))
"""


def their_continuation(folder, ids, count):
    tokens = their_model(folder, torch.float32).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(ids) :].tolist()


def test_train_launches_ranks_and_prints_json_alone(command, tiny, unsplit, tmp_path):
    code, printed, progress = command(*arguments(tiny, tmp_path / "new" / "run", microbatches=2), "--json")
    report = json.loads(printed)
    assert (code, report["ranks"], report["microbatches"], report["kind"]) == (0, 2, 2, "measured")
    assert_same_losses(report, unsplit)
    assert progress.count(f"step 6/6  loss {report['losses'][-1]:.4f}") == 1
    assert f"measured; hardware: {report['hardware']}" in progress
    assert (tmp_path / "new" / "run" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "already complete" in command(*arguments(tiny, tmp_path / "new" / "run", ranks=1))[1]


def test_under_torchrun_only_rank_0_speaks(tiny, unsplit, tmp_path):
    # torchrun's own store listens on every interface, so this plays its part on loopback.
    listener = socket.create_server(("127.0.0.1", 0))
    port, patience = listener.getsockname()[1], timedelta(seconds=120)
    store = dist.TCPStore("127.0.0.1", port, None, True, patience, False, master_listen_fd=listener.detach())
    torchrun = {"MASTER_ADDR": store.host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    torchrun |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    commands = [
        arguments(tiny, tmp_path, ranks=3, device="auto"),
        [*arguments(tiny, tmp_path), "--json"],
        ["generate", f"--model={tmp_path}", "--prompt=Rank", "--max-new-tokens=5", "--json"],
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SEVERAL_COMMANDS, json.dumps(commands)],
            env=os.environ | torchrun | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        (printed, notices), (other_printed, other_notices) = (process.communicate(timeout=200) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], notices + other_notices
    assert other_printed == ""
    assert not any(words in other_notices for words in ("minitp:", "step", "Traceback"))
    assert notices.count("minitp: --ranks is 3, but torchrun started 2") == 1
    report, end = json.JSONDecoder().raw_decode(printed)
    assert_same_losses(report, unsplit)
    assert json.loads(printed[end:])["new_tokens"] == their_continuation(tmp_path, list(b"Rank"), 5)


def test_tp_2_by_fsdp_2_follows_one_process_for_20_steps_and_resumes(command, tiny, tmp_path):
    options = {"steps": 20, "batch": 4, "save_every": 10, "validate_every": 10}
    expected = json.loads(command(*arguments(tiny, tmp_path / "one", ranks=1, **options), "--json")[1])
    given = [*arguments(tiny, tmp_path / "four", fsdp=2, **options), "--json"]
    report = json.loads(as_under_torchrun(agent_store(), STOPS_AND_RESUMES, *given, size=4)[0])
    assert (report["ranks"], report["fsdp"], report["resumed_after"]) == (4, 2, 10)
    assert_same_losses(report, expected)


@pytest.fixture
def with_words(tiny, tmp_path):
    """`tiny`, with a tokenizer that starts a prompt with <s>, and that would cut any text to 2 tokens."""
    words = {"<s>": 0, "?": 1, "split": 2, "them": 3, "beyond": 256} | {f"w{index}": index for index in range(4, 256)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(2)
    folder = shutil.copytree(tiny, tmp_path / "words")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_generate_uses_the_tokenizer_and_the_seed(command, with_words):
    def generate(*options):
        return command("generate", "--model", with_words, "--prompt", "split them", "--ranks", 1, *options)[1]

    report = json.loads(generate("--max-new-tokens", 6, "--json"))
    assert (report["prompt_tokens"], report["new_tokens"]) == ([0, 2, 3], their_continuation(with_words, [0, 2, 3], 6))
    assert generate("--max-new-tokens", 6) == report["text"] + "\n"
    first, again, other = (generate("--temperature", 1, "--max-new-tokens", 6, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("temperature", [0, 1])
def test_generating_from_ruined_weights_gives_one_short_message(pool, command, with_words, temperature):
    weights = load_file(with_words / "model.safetensors")
    weights["lm_head.weight"][-1, 0] = float("nan")  # in the last rank's part of the vocabulary
    save_file(weights, with_words / "model.safetensors")
    with mock.patch.object(running, "launch", return_value=nullcontext(pool(2))):
        message, printed, _ = command("generate", "--model", with_words, "--prompt=them", "--temperature", temperature)
    assert message.startswith("minitp: the logits after 2 tokens are not finite")
    assert printed == ""


def test_a_long_text_is_tokenised_whole_and_an_id_out_of_range_is_refused(with_words):
    codec = Codec(Files(with_words), 256)
    assert codec.encode("split them\n" * 25_000).tolist() == [2, 3] * 25_000
    with pytest.raises(ValueError, match="the id 256, but the model's vocabulary runs from 0 to 255"):
        codec.encode("split beyond")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(("newline", "text"), [("\r\n", TEXT), ("\r", TEXT), ("\n", TEXT.rstrip())])
def test_a_text_is_the_same_from_any_editor(tiny, tmp_path, encoding, newline, text):
    (tmp_path / "мой текст.txt").write_text(text, encoding=encoding, newline=newline)
    assert bytes(job(tiny, tmp_path / "run", tmp_path / "мой текст.txt").batches._ids.tolist()) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"too short", "the text has 10 tokens, but --seq 11 needs 23"),
        ("one\ntwo\nGröße\n".encode("cp1252"), "not UTF-8 text at line 3"),
        (TEXT.encode("utf-16")[:-1], "cut short"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not plain text"),
    ],
)
def test_a_bad_text_is_named(command, tiny, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    assert message in command(*arguments(tiny, tmp_path / "run", text=tmp_path / "text"))[0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train --ranks 0", "--ranks must be from 1 to 8"),
        ("train --ranks 100000", "--ranks must be from 1 to 8"),
        ("train --model tiny --ranks 5", "5 ranks, but only 4 attention heads"),
        ("train --stage fast", "unknown --stage 'fast'"),
        ("train --microbatches 0", "microbatches must be a whole number from 1 to 64"),
        ("train --microbatches 2 --stage megatron", "need --stage ring or async, not megatron"),
        ("train --regather --stage naive", "need --stage ring or async"),
        ("train --fsdp 3", "--fsdp must be from 1 to 2"),
        ("train --fsdp 2 --batch 3", "has to divide both the 2 ranks and --batch 3"),
        ("train --device tpu", "--device must be"),
        ("train --steps 0", "--steps must be from 1"),
        ("train --lr nan", "--lr must be"),
        ("train --steps 5 --warmup 6", "--warmup must be from 0 to 5"),
        ("train --save-every 0", "--save-every must be"),
        ("train --batch 100000 --seq 100000", "the limit is 1,048,576"),
        ("train --text absent.txt", "there is no file absent.txt"),
        ("train --text tiny", "is a folder"),
        ("train --text pipe", "is a pipe"),
        ("train --text huge", "the limit is 200 MB"),
        ("train --out huge", "--out takes a folder"),
        ("train --out tiny", "no run of minitp train"),
        ("train --model ./absent", "there is no folder"),
        ("train --model wordless", "has no tokenizer.json"),
        ("generate --prompt=", "--prompt is empty"),
        ("generate --prompt a --max-new-tokens -1", "--max-new-tokens must be"),
        ("generate --prompt a --temperature -1", "--temperature must be"),
        ("generate --prompt a --model cut", "damaged or incomplete"),
    ],
)
def test_a_mistake_is_named_before_any_rank_starts(command, tiny, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "launch", mock.Mock(side_effect=AssertionError("ranks were launched")))
    for name in ("tiny", "wordless", "cut"):
        shutil.copytree(tiny, name)
    edit_json(tmp_path / "wordless" / "config.json", vocab_size=300)
    os.truncate("cut/model.safetensors", 9000)
    os.mkfifo("pipe")
    with open("huge", "wb") as file:
        file.truncate(201 * 10**6)  # sparse
    code, printed, _ = command(*args.split())
    assert message in code
    assert printed == ""
    assert not os.path.exists("minitp-run")


@pytest.mark.parametrize("name", ["data.jsonl", "data"])
def test_json_lines_are_not_trained_on_as_text(tiny, tmp_path, name):
    (tmp_path / name).write_text('{"text": "one two three"}\r\n' * 20, encoding="utf-8-sig")
    with pytest.raises(ValueError, match="holds JSON or JSON lines"):
        job(tiny, tmp_path / "out", tmp_path / name)
    assert job(tiny, tmp_path / "out", (tmp_path / name).rename(tmp_path / "data.txt")).batches.training(1)


def test_a_run_that_cannot_fit_in_memory_is_refused(command, tmp_path):
    with mock.patch("os.sysconf", return_value=2**15):  # a GiB
        assert "for activations, but the machine has 1.1 GB" in command(*arguments("builtin", tmp_path, batch=9999))[0]


def test_a_rank_that_runs_out_of_memory_gives_one_short_message(pool, command, tiny, tmp_path):
    def work(group, *args):
        torch.empty(2**60 * group.rank, dtype=torch.uint8)
        return loop.run_training(group, *args)

    ranks = nullcontext(pool(2))
    with mock.patch.object(running, "launch", return_value=ranks), mock.patch.object(training, "run_training", work):
        message = command(*arguments(tiny, tmp_path))[0]
    assert message.startswith("minitp: rank 1 ran out of memory")
    assert "Traceback" not in message
