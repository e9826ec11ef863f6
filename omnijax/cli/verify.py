"""Defines `omnijax verify`, which compares omnijax with PyTorch."""

from typing import Annotated

import typer

from omnijax.cli.flags import Codec, Variant
from omnijax.cli.support import require_extra
from omnijax.errors import InputError, OmnijaxError


def verify(
    model: Annotated[str, typer.Argument(help="Any model or codec: an alias, a hub id, or a folder.")],
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Runs the Python files in the checkpoint, to compare with them.")
    ] = False,
    codec: Codec = None,
    dtype: Annotated[str, typer.Option(help="Ours: float32, or bfloat16 as served on a GPU.")] = "float32",
    tolerance: Annotated[
        float | None, typer.Option(help="The bound on relative errors. By default 1e-4, or 0.1 in bfloat16.")
    ] = None,
    variant: Variant = None,
) -> None:
    """Compare omnijax with PyTorch on a checkpoint, layer by layer."""
    if tolerance is not None and not 0 < tolerance < 1:
        raise InputError(f"--tolerance must be above 0 and below 1, not {tolerance}")
    require_extra("torch")
    from omnijax.verification.checks import HEADING, NOT_IN_BFLOAT16
    from omnijax.verification.comparison import compare

    print(HEADING)
    checks = []
    for check in compare(
        model, codec, dtype, trust_remote_code=trust_remote_code, tolerance=tolerance, variant=variant
    ):
        print(check, flush=True)
        checks.append(check)
    left_out = [check.name for check in checks if check.error is None]
    if failed := [check.name for check in checks if check.failed]:
        raise OmnijaxError(f"{len(failed)} of the checks failed. The first to diverge: {failed[0]}")
    if trust_remote_code and (missed := [x for x in checks if x.error is None and x.note != NOT_IN_BFLOAT16]):
        names = ", ".join(check.name for check in missed)
        raise OmnijaxError(f"checks that --trust-remote-code asks for could not run ({names}): {missed[0].note}")
    print(f"{len(checks) - len(left_out)} checks passed." + f" Left out: {', '.join(left_out)}." * bool(left_out))
