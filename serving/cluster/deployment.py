"""`omnijax serve --replicas`, and the same application for a Serve config: one engine for each GPU, on Ray Serve."""

import contextlib
import dataclasses
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic

from omnijax.backend import process
from omnijax.errors import InputError, OmnijaxError
from omnijax.logs import STATUS, Level, LogSettings
from omnijax.serving import limits
from omnijax.serving.address import bind, url_of
from omnijax.serving.allow_list import AllowList
from omnijax.serving.cluster.loopback import refuse_haproxy
from omnijax.serving.settings import Launch, ServerSettings, compat_named
from omnijax.text.pronunciation_files import read_pronunciations

logger = logging.getLogger(__name__)

_NAME = "omnijax"
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_PASSED_ON = ("HF_", "JAX_", "OMNIJAX_", "XLA_")
_NO_CRASH_HANDLER = "RAY_DISABLE_FAILURE_SIGNAL_HANDLER"
# Otherwise every chunk crosses to another thread, through a queue that does not wait for a slow client.
_ONE_EVENT_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}


class _Arguments(pydantic.BaseModel, extra="forbid"):
    """Checks the arguments of a Serve config, which are the flags of `omnijax serve`."""

    replicas: pydantic.PositiveInt = 1
    gpus_per_replica: pydantic.NonNegativeInt = 1
    model: str | None = None
    codec: str | None = None
    dtype: str | None = None
    variant: str | None = None
    quantize: str | None = None
    random_weights: str | None = None
    transcriber: str | None = None
    max_streams: pydantic.PositiveInt | None = None
    max_queue: pydantic.NonNegativeInt = Launch.max_queue
    max_wait: pydantic.NonNegativeFloat | None = Launch.max_wait_s
    voices_dir: str | None = None
    served_model_name: tuple[str, ...] = ()
    compat: str = "openai"
    allow_path: tuple[str, ...] = ()
    allow_url: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    api_keys_file: str | None = pydantic.Field(
        default_factory=lambda: os.environ.get("OMNIJAX_API_KEYS_FILE"), min_length=1, validate_default=True
    )
    drain_timeout: float = pydantic.Field(ServerSettings.drain_s, ge=0, le=86400)
    log_level: Level = "info"
    log_format: Literal["text", "json"] = "text"
    encoders: int | None = pydantic.Field(None, ge=0, le=64)
    normalize: bool | None = None
    word_timestamps: bool = False
    pronunciations: Path | None = None
    max_conversations: pydantic.NonNegativeInt | None = None

    def launch(self) -> Launch:
        """Returns what each replica is made from."""
        settings = ServerSettings(
            compat=compat_named(self.compat),
            api_key=os.environ.get("OMNIJAX_API_KEY"),
            allowed=AllowList(self.allow_path, self.allow_url),
            origins=self.allow_origin,
            api_keys_file=Path(self.api_keys_file).expanduser().absolute() if self.api_keys_file else None,
            drain_s=self.drain_timeout,
            normalize=self.normalize,
            word_timestamps=self.word_timestamps,
            pronunciations=read_pronunciations(self.pronunciations.expanduser()) if self.pronunciations else None,
        )
        return Launch(
            model=self.model,
            codec=self.codec,
            dtype=self.dtype,
            variant=self.variant,
            quantize=self.quantize,
            random_weights=self.random_weights,
            max_streams=self.max_streams,
            max_queue=self.max_queue,
            max_wait_s=self.max_wait,
            voices_dir=self.voices_dir,
            other_names=self.served_model_name,
            settings=settings,
            encoders=self.encoders,
            log=LogSettings(self.log_level, self.log_format),
            transcriber=self.transcriber,
            max_conversations=self.max_conversations,
        )


def application(arguments: Mapping[str, Any]) -> Any:
    """Builds the application that a Serve config names. A single key comes from OMNIJAX_API_KEY, so is not in it."""
    flags = _Arguments.model_validate(arguments)
    return _deployments(flags.launch(), flags.replicas, flags.gpus_per_replica, {})


def serve_replicas(launch: Launch, replicas: int, host: str, port: int, ray_address: str | None) -> None:
    """Serves on Ray until it is interrupted, and then lets open requests end."""
    started = time.monotonic()
    if ray_address is None:
        refuse_haproxy()
        with bind(host, port, launch.settings) as listener:
            port = listener.getsockname()[1]
        from omnijax.serving.models import fetch_and_check

        fetch_and_check(launch)
    elif launch.voices_dir is None:
        logger.warning("Each machine keeps voices of its own; give --voices-dir a folder that they all share")
    environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    if ray_address is None:
        environment["HOME"] = os.path.expanduser("~")
    if launch.log.form == "json":  # Ray would put a process's name before each line that it passes on.
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    with contextlib.suppress(KeyboardInterrupt), connected(ray_address, replicas) as ray:
        from ray import serve

        process.interrupt_on_signals()
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        gpus = 0 if os.environ.get("JAX_PLATFORMS") == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        if ray_address is None and 0 < gpus < replicas:
            raise InputError(
                f"--replicas is {replicas}, and this machine has {gpus} GPU{'s' * (gpus > 1)}; each needs one"
            )
        serve.start(http_options={"host": host, "port": port}, logging_config=_LOGGING)
        ends_with_ray = False
        try:
            _deploy(_deployments(_with_absolute_paths(launch), replicas, min(gpus, 1), environment))
            signals = process.deferred_signals()
            logging.getLogger(STATUS).info("Ready in %.1f s on %s", time.monotonic() - started, url_of(host, port))
            while not signals:
                time.sleep(0.1)
            _drain(launch.settings.drain_s)
        except KeyboardInterrupt:
            ends_with_ray = ray_address is None  # Removing the application would wait for replicas that are loading.
        finally:
            if not ends_with_ray:
                _remove()


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[Any]:
    """Joins a cluster, or starts one that listens on loopback only and asks nothing of any other address."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if address is None or address.startswith(("127.", "localhost")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # which, on Linux too, keeps Ray on loopback
    # Ray's handler of crashes takes SIGTERM for one. The workers keep theirs, since Ray reads this as it is imported.
    was_set = _NO_CRASH_HANDLER in os.environ
    os.environ.setdefault(_NO_CRASH_HANDLER, "1")
    import ray

    if not was_set:
        del os.environ[_NO_CRASH_HANDLER]
    with tempfile.TemporaryDirectory() as home:
        try:
            if address is None:
                _start_local(ray, Path(home), cpus)
            else:
                ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from None
        try:
            yield ray
        finally:
            ray.shutdown()


def _start_local(ray: Any, home: Path, cpus: int) -> None:
    """Starts Ray, with a file that says where it runs: otherwise it asks the clouds' metadata addresses."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # Ray would keep its token in a home that replicas do not share.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("RAY_worker_niceness", "0")  # At its usual 15, a busy host starves engines and proxies.
    real_home, os.environ["HOME"] = os.path.expanduser("~"), str(home)
    try:
        ray.init(
            "local",
            num_cpus=max(os.cpu_count() or 1, cpus),
            include_dashboard=False,
            logging_level=logging.WARNING,
            object_store_memory=1 << 30,
        )
    finally:
        os.environ["HOME"] = real_home


def _deployments(launch: Launch, replicas: int, gpus: int, environment: dict[str, str]) -> Any:
    from ray import serve

    from omnijax.serving.cluster.board import Board
    from omnijax.serving.cluster.replica import Replica

    board = serve.deployment(
        Board, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1024, logging_config=_LOGGING
    )
    engine = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_gpus": gpus, "runtime_env": {"env_vars": _ONE_EVENT_LOOP | environment}},
        max_ongoing_requests=limits.OPEN_REQUESTS + limits.SOCKETS,  # Each engine has a queue of its own.
        health_check_period_s=2,
        graceful_shutdown_timeout_s=launch.settings.drain_s,
        max_constructor_retry_count=2,
        logging_config=_LOGGING,
    )
    return engine.bind(launch, board.bind(), replicas)


def _deploy(deployments: Any) -> None:
    from ray import serve

    try:
        serve.run(deployments, name=_NAME)
    except RuntimeError as error:
        raise OmnijaxError(f"the replicas did not start, for the reason above ({error})") from None


def _drain(timeout_s: float) -> None:
    """Waits for the open requests. The routes stay up meanwhile, since without them Ray would answer 404, not 503."""
    from ray import serve

    from omnijax.serving.draining import STOPPING, TIDYING_S

    logger.info(STOPPING, timeout_s)
    with contextlib.suppress(TimeoutError):
        serve.get_deployment_handle("Board", _NAME).drain.remote().result(timeout_s=timeout_s + TIDYING_S)


def _remove() -> None:
    from ray import serve

    with contextlib.suppress(TimeoutError):  # It waits a minute, and a replica may take longer.
        serve.delete(_NAME)
    while _NAME in serve.status().applications:
        time.sleep(0.5)


def _with_absolute_paths(launch: Launch) -> Launch:
    """Makes the launch's paths absolute, since a replica may have another working directory."""
    paths: Any = {name: getattr(launch, name) for name in ("model", "codec", "voices_dir", "transcriber")}
    for name, path in paths.items():
        if path and (name == "voices_dir" or ("/" in path and os.path.isdir(os.path.expanduser(path)))):
            paths[name] = os.path.abspath(os.path.expanduser(path))
    return dataclasses.replace(launch, **paths, other_names=(*launch.other_names, *filter(None, [launch.model])))
