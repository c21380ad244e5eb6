FROM python:3.11-slim-bookworm

# The torch of the default index brings gigabytes of CUDA libraries, which a server does not need.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN pip install --index-url "$TORCH_INDEX" torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY capsnet_core /src/capsnet_core
COPY mindrec /src/mindrec
RUN pip install "/src[cpu,serve,postgres]" && rm -r /src

RUN useradd --uid 10001 --create-home mindrec && install -d -o mindrec /data
USER 10001
WORKDIR /data
VOLUME /data

EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m CMD ["python", "-c", "from http.client import HTTPConnection; server = HTTPConnection('127.0.0.1', 8000, timeout=8); server.request('GET', '/ready'); raise SystemExit(server.getresponse().status != 200)"]

# The server refuses to start without MINDREC_API_KEY, since it listens on all addresses.
ENTRYPOINT ["mindrec"]
CMD ["serve", "--model", "/data/model", "--host", "0.0.0.0", "--events", "--set-items", "--update-every", "1h"]
