# A CPU server. See docs/builds.md.
FROM python:3.12-bookworm AS build
RUN pip install --no-cache-dir uv
# The image may run on another CPU than the one that builds it. Pass ON for this machine only.
ARG NATIVE=OFF
ENV CMAKE_ARGS="-DGGML_NATIVE=${NATIVE}" UV_PROJECT_ENVIRONMENT=/opt/llamakv UV_PYTHON_DOWNLOADS=never
WORKDIR /source
# llama.cpp takes minutes to compile, so it gets a layer that a change to llamakv leaves alone.
COPY pyproject.toml uv.lock ./
COPY cmake/recipe cmake/recipe
RUN uv sync --frozen --extra all --no-install-project
COPY . .
RUN uv sync --frozen --extra all --no-editable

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
