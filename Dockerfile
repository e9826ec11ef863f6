# Untested: this image has never been built.
#   docker build -t omnijax .                    # --build-arg EXTRAS=cuda12,ray for an older driver; EXTRAS=ray for a CPU
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v omnijax:/data omnijax -m local
FROM python:3.12-slim

# CUDA comes in pip's wheels, so the host supplies only its driver.
ARG EXTRAS=cuda13,ray
COPY . /src
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src \
    && useradd --home-dir /data --create-home omnijax

# Downloads, compiled programs and voices all live under the home folder.
USER omnijax
WORKDIR /data
VOLUME /data
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["omnijax", "serve", "--host", "0.0.0.0"]
