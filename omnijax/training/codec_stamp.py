"""Notes in a prepared record which codec made its codes. Another codec's codes may have the very same shape."""

import functools
import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from omnijax.convert.checkpoint import Checkpoint
from omnijax.errors import CheckpointError, InputError
from omnijax.families.pairing import codec_name
from omnijax.training.base import Base, fingerprint

logger = logging.getLogger(__name__)

CODEC_KEY = "omnijax_codec"


def stamp_of(codec: Checkpoint) -> dict[str, str]:
    """Returns a codec's name and a digest of its codebooks, which give the codes their meaning.

    The digest stays the same if the codec is moved, converted, saved in bfloat16 or given another decoder.
    """
    names = sorted(name for name, info in codec.tensors.items() if "codebook" in name and len(info.shape) == 2)
    digest = hashlib.sha256()
    for name in names:
        digest.update(codec.read(name).astype(jnp.bfloat16).tobytes())
    return {"name": codec.name, "digest": digest.hexdigest()[:16] if names else fingerprint(codec)}


class CodecCheck:
    """Refuses records whose codes are of another codec than a talker's. Those with no stamp pass."""

    def __init__(self, base: Base) -> None:
        self._base = base

    def __call__(self, fields: Mapping[str, Any]) -> None:
        """Raises `InputError` if a record's stamp is another codec's."""
        if (stamp := fields.get(CODEC_KEY)) is None:
            return
        if not isinstance(stamp, dict) or not all(isinstance(stamp.get(key), str) for key in ("name", "digest")):
            raise InputError(f"{CODEC_KEY} must hold a name and a digest, not {stamp!r:.60}")
        # Training needs no codec, so one that both sides call by the same hub id is not downloaded.
        if stamp["name"] == self._hub_id or not self._own or stamp["digest"] == self._own["digest"]:
            return
        raise InputError(
            f"its codes were made by the codec {stamp['name']!r:.200}, and this model's, {self._own['name']!r}, has "
            "other codebooks; pass that one as --codec, or make the codes anew with `omnijax prepare --encode-again`"
        )

    @functools.cached_property
    def _hub_id(self) -> str | None:
        talker = self._base.talker
        is_on_hub = self._base.codec is None and not (talker.file("config.json").parent / codec_name(talker)).is_dir()
        return codec_name(talker) if is_on_hub else None

    @functools.cached_property
    def _own(self) -> dict[str, str] | None:
        try:
            return stamp_of(self._base.open_codec())
        except CheckpointError as error:
            logger.warning("The records' codec cannot be compared with the model's: %s", error)
            return None
