# One annotation on the cluster of raycluster.yaml. Applied again after a failure, it resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: annotate
spec:
  clusterSelector: {ray.io/cluster: revise-vqatd}
  submissionMode: HTTPMode
  entrypoint: >-
    revise-vqatd annotate s3://my-bucket/data/photos --question "What is happening?" --output s3://my-bucket/runs/first
