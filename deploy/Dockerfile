# From the top of the checkout: docker build -f deploy/Dockerfile -t llmflow .

FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/llmflow \
 && /opt/llmflow/bin/pip install --no-cache-dir --constraint /source/requirements.txt "/source[s3]"

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --home-dir /var/lib/llmflow llmflow \
 && install -d -o llmflow -g llmflow -m 700 /var/lib/llmflow
COPY --from=build /opt/llmflow /opt/llmflow
ENV PATH=/opt/llmflow/bin:$PATH \
    LLMFLOW_CONFIG=/etc/llmflow/gateway.hcl
USER 10001:10001
VOLUME /var/lib/llmflow
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
  CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8080/healthz')"]
ENTRYPOINT ["llmflow"]
CMD ["serve"]
