"""Train four face recognisers on a directory of identities, and explain their predictions."""

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

from pytest_leakage import LeakageError

from .dataset import MIN_IMAGES_PER_IDENTITY, load_dataset
from .experiment import run_experiment
from .explanations import ExplanationConfig
from .networks import NETWORKS
from .summary import write_summary

OPTION_RANGES = {
    "epochs": (1, 100_000),
    "min_images": (MIN_IMAGES_PER_IDENTITY, 100_000),
    "images": (2, 100_000),
    "samples": (32, 20_000),  # the range of explain_image, checked here before the training
    "seed": (0, 2**32),
}


def main(arguments: list[str] | None = None) -> None:
    options = _build_parser().parse_args(arguments)
    try:
        _validate_options(options)
        _run_experiments(options)
    except LeakageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: cannot use the output directory {options.out}. Choose another.\n  {error}"
        )


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "python -m examples.recognisers",
        description=__doc__,
        formatter_class=ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("people", type=Path, help="input directory, with a subdirectory of images per identity")
    add("out", type=Path, help="output directory; its images show faces")
    add("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS), help="networks to train")
    add("--min-images", type=int, default=MIN_IMAGES_PER_IDENTITY, help="minimum per identity")
    add("--epochs", type=int, default=40, help="training epochs")
    add("--images", type=int, default=15, help="test images to explain per measurement")
    add("--samples", type=int, default=300, help="perturbed images per explanation")
    # At 32 pixels, replacing a superpixel with its mean color barely changes the input.
    add("--fill", choices=("mean", "shifted"), default="shifted", help="hidden superpixels' color")
    add("--seed", type=int, default=0, help="seed of the split, the training and the explanations")
    return parser


def _validate_options(options: Namespace) -> None:
    for name, (minimum, maximum) in OPTION_RANGES.items():
        if not minimum <= (value := getattr(options, name)) <= maximum:
            flag = "--" + name.replace("_", "-")
            raise LeakageError(f"{flag} must be from {minimum} to {maximum:,}, not {value}.")
    if options.out.resolve().is_relative_to(options.people.resolve()):
        raise LeakageError(
            f"the output directory {options.out} is inside the input directory {options.people}, "
            "so the next run would read it as an identity. Choose another."
        )


def _run_experiments(options: Namespace) -> None:
    config = ExplanationConfig(options.images, options.samples, options.seed, options.fill)
    dataset = load_dataset(options.people, options.min_images, options.seed)
    results = {
        name: run_experiment(network, dataset, options.epochs, config, options.out / name)
        for name, network in NETWORKS.items()
        if name in options.networks
    }
    summary = write_summary(results, dataset, options.out)
    print(f"\n{summary}\nSaved as {options.out / 'summary.md'}")


if __name__ == "__main__":
    main()
