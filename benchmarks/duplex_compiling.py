"""Plans conversations at the published sizes, and compiles their programs for a card that is not there. Nothing is run.

It says how much temporary memory each takes, and whether it can be a CUDA graph. It needs what
`benchmarks.other_cards` does.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax

from benchmarks.chat_compiling import CARD_BYTES
from benchmarks.other_cards import absent_card, describe_compiled
from omnijax.api.chat_loading import opened_chat
from omnijax.api.chat_memory import divide_memory
from omnijax.convert.quantizing import int8_table
from omnijax.duplex.device import PARTS, empty_batches, make_programs
from omnijax.duplex.steps import empty_state

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minicpm-o")
    parser.add_argument("--programs", nargs="*", default=list(PARTS))
    parser.add_argument("--conversations", type=int, help="by default as many as fit")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--hlo", type=Path, help="a folder for the optimised programs")
    args = parser.parse_args()
    with absent_card((9, 0)) as placed, opened_chat(args.model, random_weights=True) as (files, table):
        table = int8_table(table, table.abstract("bfloat16").int8_paths) if args.int8 else table
        abstract: Any = table.abstract("bfloat16")
        model, shapes = placed(abstract).duplex(files, served=True), abstract.pipeline(True)
        limits: Any = {"max_streams": None, "max_conversations": args.conversations}
        replies, plan = divide_memory(
            shapes, abstract.duplex(files, True), CARD_BYTES, for_server=True, gpu=True, **limits
        )
        assert plan
        print(plan, next(iter(replies.values())), sep="\n", flush=True)
        state = jax.eval_shape(functools.partial(empty_state, model, plan))
        state["vocabulary"] = jax.ShapeDtypeStruct((model.facts.num_tokens,), "int32")
        programs = make_programs(model)
        for name, batch in (each for each in empty_batches(model, plan) if each[0] in args.programs):
            parts, size = placed(tuple(state[part] for part in PARTS[name])), len(batch[0])
            hlo = args.hlo and args.hlo / f"{name}-{size}.txt"
            describe_compiled(f"{name} {size}", programs[name], parts, batch, hlo)
