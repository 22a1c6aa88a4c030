"""Ablations of sac-dist's components: python benchmarks/sac_dist_demos.py [--seeds 3,4,5] [NAME]..."""

import argparse
import sys
import time
from pathlib import Path

HELPERS_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "helpers"
sys.path[:0] = [str(HELPERS_DIRECTORY)]

from sac_dist_demonstrations import DEMONSTRATIONS  # type: ignore[import-not-found]  # noqa: E402


def main() -> None:
    demonstrations = {each.__name__.removeprefix("measure_"): each for each in DEMONSTRATIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(demonstrations)}")
    parser.add_argument("--seeds", default="3,4,5")
    options = parser.parse_args()
    for name in options.names or demonstrations:
        start_time = time.process_time()
        results = [demonstrations[name](int(seed)) for seed in options.seeds.split(",")]
        print(f"{name} ({time.process_time() - start_time:.1f} s of CPU): {demonstrations[name].__doc__}")
        for metric in results[0]:
            print(f"  {metric:24}" + "".join(f"{result[metric]:10.3f}" for result in results), flush=True)


if __name__ == "__main__":
    main()
