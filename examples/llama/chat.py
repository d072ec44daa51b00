"""Answers a prompt with a Hugging Face Llama model, split across ranks by Hetra.

This script only fetches the model and turns text into tokens and back. hetra-llama does the rest.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Why is the sky blue?"
# Repositories often hold the same weights again in other formats, and in subfolders.
WANTED_FILES = ["*.json", "*.jinja", "model*.safetensors", "merges.txt", "tokenizer.model"]


class ChatError(Exception):
    """A failure that the user can act on, shown without a traceback."""


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    build = Path(__file__).resolve().parents[2] / "build"
    parser.add_argument("--build", type=Path, default=build, help="the folder with hetra-llama")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--prompt", default=DEFAULT_PROMPT, help="what to ask")
    parser.add_argument("--ranks", type=positive, default=2, help="processes that share the model")
    parser.add_argument("--max-tokens", type=positive, default=256, help="the answer's limit")
    return parser.parse_args()


def find_program(build: Path, name: str, remedy: str) -> str:
    program = (build / name).resolve()
    if not program.is_file():
        raise ChatError(f"{program} is missing; {remedy}")
    return str(program)


def fetch(model: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=WANTED_FILES, ignore_patterns="*/*"))
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base class
        raise ChatError(f"{model} is not a folder, and cannot be downloaded: {error}") from error


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # late, since it takes seconds

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exception
        raise ChatError(f"cannot load a tokenizer from {folder}: {error}") from error


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """A chat model gets the prompt as a user's turn; a base model, as text to continue."""
    try:
        prompt.encode()
    except UnicodeError as error:
        raise ChatError("the prompt is not valid UTF-8") from error
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    turn = {"role": "user", "content": prompt}
    text = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def records(command: list[str]) -> Generator[dict[str, Any], None, None]:
    """Runs the ranks, and yields each line of JSON as they write it."""
    try:
        ranks = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
    except OSError as error:
        raise ChatError(f"cannot start the ranks: {error}") from error
    with ranks:
        try:
            for line in ranks.stdout or ():
                yield json.loads(line[line.index("{") :])  # after the launcher's label
            status = ranks.wait()
        finally:
            ranks.terminate()
    if status != 0:
        raise ChatError(f"the ranks failed with status {status}")


def stream_answer(tokenizer: Any, command: list[str]) -> dict[str, Any]:
    """Prints the answer as it comes, and returns the summary that follows it."""
    tokens: list[int] = []
    summary: dict[str, Any] = {}
    text = shown = ""
    with closing(records(command)) as lines:
        for record in lines:
            if "token" not in record:
                summary = record
                continue
            tokens.append(record["token"])
            text = tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            # A character may span tokens: hold back the stand-in for an unfinished one.
            finished = text.rstrip("\N{REPLACEMENT CHARACTER}")
            print(finished[len(shown) :], end="", flush=True)
            shown = finished
    print(text[len(shown) :])
    return summary


def describe(summary: dict[str, Any]) -> str:
    lines = [
        f"ranks   {summary['ranks']}, with {summary['kernels']} kernels; "
        f"rank 0 holds {summary['weight_bytes'] / 1e6:.0f} MB of weights",
        f"prompt  {summary['prompt_tokens']} tokens, "
        f"{summary['prompt_tokens'] / summary['prompt_seconds']:.1f} tokens/s",
    ]
    if steps := summary["decode_tokens"]:
        seconds = summary["decode_seconds"]
        lines.append(
            f"answer  {steps + 1} tokens, {steps / seconds:.1f} tokens/s, "
            f"{summary['collective_seconds'] / seconds:.1%} of the time in collectives"
        )
    if summary["stop"] != "eos":
        limit = "--max-tokens" if summary["stop"] == "max-tokens" else "the model's context"
        lines.append(f"The answer was cut short by {limit}.")
    return "\n".join(lines)


def chat(options: argparse.Namespace) -> None:
    launcher = find_program(options.build, "hetra", "run make")
    decoder = find_program(
        options.build, "hetra-llama", "install jansson (Debian: libjansson-dev), then run make"
    )
    folder = fetch(options.model)
    tokenizer = load_tokenizer(folder)
    command = [launcher, "run", "-n", str(options.ranks), "--", decoder]
    command += ["--max-tokens", str(options.max_tokens), str(folder)]
    command += map(str, encode(tokenizer, options.prompt))
    print(f"> {options.prompt}\n", flush=True)
    summary = stream_answer(tokenizer, command)
    print(f"\n{describe(summary)}", flush=True)


def main() -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        chat(parse_arguments())
    except ChatError as error:
        print(f"chat.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has seen enough. Without this, Python's last flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


if __name__ == "__main__":
    sys.exit(main())
