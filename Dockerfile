# A CPU server. See docs/builds.md.
FROM python:3.12-bookworm AS build
RUN pip install --no-cache-dir uv
# The image may run on another CPU than the one that builds it. Pass ON for this machine only.
ARG NATIVE=OFF
ENV CMAKE_ARGS="-DGGML_NATIVE=${NATIVE}" VIRTUAL_ENV=/opt/llamakv UV_COMPILE_BYTECODE=1
WORKDIR /source
# llama.cpp takes minutes to compile, so it gets a layer that a change to llamakv leaves alone.
COPY pyproject.toml uv.lock ./
RUN python -m venv --without-pip "$VIRTUAL_ENV" \
    && uv export --quiet --frozen --no-dev --extra all --no-emit-project --output-file locked.txt \
    && uv pip install --requirements locked.txt
COPY . .
RUN uv pip install --no-deps .

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 ffmpeg \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home llamakv \
    && install --directory --owner llamakv /data
COPY --from=build /opt/llamakv /opt/llamakv
ENV PATH="/opt/llamakv/bin:${PATH}" HF_HOME=/data/huggingface LLAMAKV_HOME=/data/llamakv
USER llamakv
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["llamakv"]
CMD ["--help"]
