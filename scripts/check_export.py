"""Checks that transformers loads what `mila export --format hf` writes, and gives mila's loss with it.

A recipe is trained briefly first. A folder or a hub name is exported as it is.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from common import ROOT, Mila, argument_parser, check_all, compare_loss, positive, run
from reference import Reference

RECIPES = ["shakespeare-char", "llama-small", "moe-small"]
TEXT_CHARACTERS = 4_000
TOLERANCE = 1e-4


def repository_text() -> str:
    """The repository's Markdown and Rust files, joined."""
    listed = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    paths = sorted(ROOT / name for name in listed.stdout.split("\0") if name.endswith((".md", ".rs")))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths if path.is_file())


def check(mila: Mila, text: str, steps: int, name: str) -> str:
    with TemporaryDirectory() as folder:
        model: str | Path = name
        if not Path(name).is_dir() and (ROOT / "configs" / f"{name}.json").is_file():
            model = Path(folder, "run")
            data = Path(folder, "data.txt")
            data.write_bytes(text.encode())
            mila("train", name, "--data", data, "--out", model, "--set", f"train.steps={steps}")
        exported = Path(folder, "exported")
        family = mila("export", model, "--format", "hf", "--out", exported).json()["model_type"]
        reference = Reference(exported, AutoTokenizer.from_pretrained(exported))
        sample = text[:TEXT_CHARACTERS]
        loss = compare_loss(mila, model, sample, reference.loss(sample), TOLERANCE)
        return f"as {family}, {loss}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "recipes",
        nargs="*",
        default=RECIPES,
        metavar="RECIPE",
        help=f"a recipe in configs/, a folder or a hub name (default: {' '.join(RECIPES)})",
    )
    parser.add_argument("--data", type=Path, help="a text file (default: this repository's sources and docs)")
    parser.add_argument("--steps", type=positive, default=30, help="training steps (default: 30)")
    args = parser.parse_args()
    try:
        text = args.data.read_text(encoding="utf-8") if args.data else repository_text()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the data: {error}")
    check_all(args.recipes, partial(check, args.mila, text, args.steps))


if __name__ == "__main__":
    main()
