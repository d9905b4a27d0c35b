"""Checks that a distilled student beats the same student trained on labels alone, for the same steps.

The teacher is the shakespeare-fast recipe, made larger and trained for longer on --data. The student is that
recipe as it is. Both students have the same seed, and so the same first weights and batches.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from common import argument_parser, exit_on_failure, positive, require


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text of a megabyte or so")
    parser.add_argument("--teacher-steps", type=positive, default=1200)
    parser.add_argument("--steps", type=positive, default=320)
    parser.add_argument("--seeds", type=positive, default=3)
    args = parser.parse_args()

    with exit_on_failure(), TemporaryDirectory() as folder:

        def train(name: str, *changes: str) -> float:
            options = [word for change in changes for word in ("--set", change)]
            out = Path(folder, name)
            trained = args.mila("train", "shakespeare-fast", "--data", args.data, "--out", out, *options)
            return float(trained.json()["val_loss"])

        larger = ["model.width=96", "model.layers=3", "model.block.mlp.hidden=256", "train.optimizer.lr=0.03"]
        loss = train("teacher", *larger, f"train.steps={args.teacher_steps}")
        print(f"teacher: validation loss {loss:.4f}")
        teacher = Path(folder, "teacher")
        for seed in range(args.seeds):
            student = [f"train.steps={args.steps}", f"train.seed={seed}"]
            alone = train(f"alone-{seed}", *student)
            taught = train(
                f"taught-{seed}", *student, "train.objective=distill", f"train.objective.teacher={teacher}"
            )
            print(f"seed {seed}: on labels alone {alone:.4f}, distilled {taught:.4f}")
            require(taught < alone, "the distilled student is no better")


if __name__ == "__main__":
    main()
