# From the repository's root: docker build -f cluster/Dockerfile -t revise-vqatd:0.2.0 .
FROM rayproject/ray:2.61.0-py314-gpu

ENV RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/ray/revise-vqatd
COPY --chown=ray pyproject.toml constraints.txt README.md ./
COPY --chown=ray revise_vqatd revise_vqatd
COPY --chown=ray jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt .
