FROM docker.io/library/debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv
COPY pyproject.toml hatch_build.py README.md LICENSE /src/
COPY bpf /src/bpf
COPY ebpf_egress /src/ebpf_egress
RUN python3 -m venv /opt/ebpf-egress \
    && EBPF_EGRESS_MYPYC=1 /opt/ebpf-egress/bin/pip install /src \
    && /opt/ebpf-egress/bin/pip uninstall -y pip setuptools
COPY cni /src/cni
COPY gate /src/gate
# The CNI plugin runs on the node itself, which may have no Python, no shell and another libc.
RUN cc -static -s -O2 -Wall -Werror -o /opt/ebpf-egress/bin/ebpf-egress-cni /src/cni/plugin.c
RUN cc -static -s -O2 -Wall -Werror -o /opt/ebpf-egress/bin/ebpf-egress-gate /src/gate/gate.c

FROM docker.io/library/debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libbpf1 libseccomp2 python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt
COPY --from=build /opt/ebpf-egress /opt/ebpf-egress
ENV PATH=/opt/ebpf-egress/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["ebpf-egress"]
