# A CPU head and up to 64 GPU workers on KubeRay. docs/clusters.md has the steps.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: revise-vqatd  # Give it the BucketAccess policy of aws.yaml.
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: revise-vqatd
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "2"}
    template:
      spec:
        serviceAccountName: revise-vqatd
        containers:
          - name: ray
            image: revise-vqatd:0.2.0
            resources:
              requests: {cpu: "4", memory: 32Gi}
              limits: {cpu: "4", memory: 32Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: revise-vqatd
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: revise-vqatd:0.2.0
              resources:
                requests: {cpu: "7", memory: 24Gi}
                limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
