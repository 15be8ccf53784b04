"""Time a whole MoE layer on a GPU: moefuse, its peers and the roofline, on the same inputs."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict

import torch

import moefuse

from . import results, tables
from .arguments import add_result_arguments, positive
from .cases import DEFAULT_MODES, SHAPES, SUITES, TOKENS, token_counts
from .contenders import CONTENDERS
from .environment import h200_tile_tables, prepare_for_kernels, require
from .measure import Contest
from .precompile import precompile
from .provenance import provenance
from .roofline import peak_rates
from .summary import counts


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. The result's `contests` gives the contenders for each pair of a layer and a mode."""
    parser = argparse.ArgumentParser(prog="python -m peers.run", description=__doc__)
    parser.add_argument("--suite", default="serving", choices=SUITES, help="the peers to compare with")
    parser.add_argument("--layers", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--modes", nargs="+", help="bf16, fp8, nvfp4, mxfp4, int4, the last three with -a8, or train")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS, help="run only these")
    parser.add_argument("--backend", default="auto", help="force one of moefuse's backends")
    parser.add_argument("--eager", action="store_true", help="use no CUDA graphs, as most trainers run")
    add_result_arguments(parser)
    args = parser.parse_args(arguments)

    peers, modes = SUITES[args.suite], args.modes or DEFAULT_MODES[args.suite]
    if unknown := [mode for mode in modes if mode not in peers]:
        parser.error(f"the {args.suite} suite has no mode {unknown[0]}; choose from {', '.join(peers)}")
    args.tokens = list(dict.fromkeys(args.tokens))
    args.contests = {
        (layer, mode): names
        for layer in args.layers
        for mode in SHAPES[layer].modes
        if mode in modes and token_counts(mode, args.tokens)
        if (names := [name for name in (*peers[mode], "moefuse") if name in args.contenders])
    }
    if not args.contests:
        parser.error("no case has these layers, modes, tokens and contenders")
    try:
        with moefuse.options(backend=args.backend):
            return args
    except ValueError as error:
        parser.error(str(error))


def find_gpu() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU, and torch finds none")
    return torch.cuda.get_device_name()


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 1 if any contender failed or moefuse's result was wrong, since the ratios then mislead."""
    args = parse(arguments)
    prepare_for_kernels()
    gpu = find_gpu()
    contenders = [CONTENDERS[name] for names in args.contests.values() for name in names]
    require(module for contender in contenders for module in contender.modules)
    packages = [package for contender in contenders for package in contender.packages]
    header = {
        "provenance": provenance(gpu, packages, args.commit, required=bool(args.json)),
        "settings": {"suite": args.suite, "backend": args.backend, "eager": args.eager},
    }
    moefuse.set_options(backend=args.backend)
    cases = []
    with h200_tile_tables():
        precompile(args.contests, args.tokens, args.backend)
        header["peak_rates_per_us"] = rates = peak_rates()
        for (layer, mode), names in args.contests.items():
            contest = Contest(layer, mode, {name: CONTENDERS[name].make for name in names})
            for tokens in token_counts(mode, args.tokens):
                cases.append(contest.measure(tokens, rates, args.eager))
                _print_progress(cases[-1])
                if args.json:  # A run that is cut short keeps what it has measured.
                    results.write(args.json, header, "cases", [asdict(case) for case in cases])
            del contest
            torch.cuda.empty_cache()
    print(tables.report([{**header, "cases": [asdict(case) for case in cases]}]))
    return int(any(case.failed or ("moefuse" in case.measured and not counts(case, "moefuse")) for case in cases))


def _print_progress(case: results.Case) -> None:
    times = ", ".join(f"{name} {figures.us:.1f}" for name, figures in case.measured.items())
    print(f"{case.name}: roofline {case.roofline_us:.1f} us, {times}", file=sys.stderr)
    for name, error in case.failed.items():
        print(f"  {name} failed: {error}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
