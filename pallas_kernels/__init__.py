"""Provides GPU kernels as one public function for each operation, each with a plain JAX reference."""

from omnijax.pallas_kernels.convolution import ConvWeights, Leaky, Snake, convolve
from omnijax.pallas_kernels.cross import cross_attention, cross_memory
from omnijax.pallas_kernels.dense import dense_attention
from omnijax.pallas_kernels.dispatch import Implementation, use_implementation
from omnijax.pallas_kernels.frame import frame_attention, frame_cache
from omnijax.pallas_kernels.interpreter import use_interpreter
from omnijax.pallas_kernels.norm import Branch, HeadNorms, add_and_normalise, normalise
from omnijax.pallas_kernels.packing import PAGE_ROWS, Packing, Segments, pack
from omnijax.pallas_kernels.paged import paged_attention, paged_cache
from omnijax.pallas_kernels.product import LinearWeights, linear
from omnijax.pallas_kernels.ring import ring_attention, ring_cache
from omnijax.pallas_kernels.rope import rope_angles, rotate
from omnijax.pallas_kernels.snake import smooth_snake
from omnijax.pallas_kernels.spans import Spans, span_attention

__all__ = [
    "PAGE_ROWS",
    "Branch",
    "ConvWeights",
    "HeadNorms",
    "Implementation",
    "Leaky",
    "LinearWeights",
    "Packing",
    "Segments",
    "Snake",
    "Spans",
    "add_and_normalise",
    "convolve",
    "cross_attention",
    "cross_memory",
    "dense_attention",
    "frame_attention",
    "frame_cache",
    "linear",
    "normalise",
    "pack",
    "paged_attention",
    "paged_cache",
    "ring_attention",
    "ring_cache",
    "rope_angles",
    "rotate",
    "smooth_snake",
    "span_attention",
    "use_implementation",
    "use_interpreter",
]
