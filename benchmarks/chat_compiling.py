"""Compiles the steps of a model that chats, at its published sizes, for a card that is not there. Nothing is run.

It says how much temporary memory each step takes, and whether it can be a CUDA graph. It needs what
`benchmarks.other_cards` does.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks.other_cards import absent_card, describe_compiled
from omnijax.backend.program import Program
from omnijax.convert.quantizing import int8_table
from omnijax.convert.table import NameTable
from omnijax.engine.batches import batch_of
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import Plan, make_plan
from omnijax.engine.steps import StageState, empty_state, step_of
from omnijax.families.random_models import random_chat
from omnijax.families.registry import with_side_parts

CARD_BYTES = 76_000_000_000


def abstract_pipeline(
    name: str, *, int8: bool = False, placed: Callable[[Any], Any] = lambda tree: tree
) -> tuple[Pipeline, Plan]:
    """Returns a published model's stages with shapes for weights, and a server's plan for them."""
    with tempfile.TemporaryDirectory() as folder:
        table: NameTable = with_side_parts(*random_chat(name, Path(folder)))[1]
    table = int8_table(table, table.abstract("bfloat16").int8_paths) if int8 else table
    plan = make_plan(table.abstract("bfloat16").pipeline(True), CARD_BYTES, max_streams=256, gpu=True)
    return placed(table.abstract("bfloat16")).pipeline(True), plan


def abstract_state(pipeline: Pipeline, plan: Plan, stage: str) -> StageState:
    """Returns the shapes of the state that a stage's step is given."""
    state = jax.eval_shape(lambda: empty_state(pipeline, stage, plan[stage]))
    source = next((edge.source for edge in pipeline.edges if edge.target == stage and not edge.capacity), None)
    return state._replace(memory=abstract_state(pipeline, plan, source).own) if source else state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an alias, such as qwen-omni-7b")
    parser.add_argument("--stages", nargs="*", help="by default all")
    parser.add_argument("--arch", default="9.0", help="the card's compute capability")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--hlo", type=Path, help="a folder for the optimised programs")
    args = parser.parse_args()
    major, minor = map(int, args.arch.split("."))
    with absent_card((major, minor)) as placed:
        pipeline, plan = abstract_pipeline(args.model, int8=args.int8, placed=placed)
        for name in args.stages or pipeline.stages:
            stage, state = pipeline.stages[name], placed(abstract_state(pipeline, plan, name))
            print(name, plan[name], flush=True)
            for shape in dict.fromkeys([plan[name].shapes[0], plan[name].shapes[-1]]):
                program, batch = Program(name, step_of(stage), stage), batch_of(stage, plan[name], [], *shape)
                hlo = args.hlo and args.hlo / f"{args.model}-{name}-{shape[0]}.txt"
                describe_compiled(f"  {shape}", program, state, batch, hlo)
