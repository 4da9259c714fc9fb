# From the top of a clone: docker build -f docs/deploy/Dockerfile -t nebulajax .
# For NVIDIA cards, add --build-arg EXTRAS='[cuda12]'. CUDA then comes from PyPI.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG EXTRAS=""
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY pyproject.toml README.md LICENSE /source/
COPY launch /source/launch
COPY nebulajax /source/nebulajax
RUN python3 -m venv /opt/nebulajax && /opt/nebulajax/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM ${BASE}
COPY --from=build /opt/nebulajax /opt/nebulajax
RUN useradd --uid 10001 --no-create-home nebulajax && install -d -o nebulajax /cache
USER 10001
# Models, packed weights and compiled programs. Mount a volume here, or every start is a first one.
ENV PATH=/opt/nebulajax/bin:$PATH XDG_CACHE_HOME=/cache HOME=/cache
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["nebulajax", "serve", "--host=0.0.0.0"]
