# Serves a model on two Kubernetes nodes, each with 8 GPUs. Needs KubeRay 1.5.1 or later.
#
#   openssl rand -hex 32 > api-key && kubectl create secret generic hocket --from-file=api-key
#   kubectl apply -f deploy/kuberay.yaml    # after you push the image of deploy/Dockerfile, and name it below
#   kubectl logs -f job/hocket              # says "serving gRPC" once the model is loaded
#   kubectl delete rayjob hocket            # keeps the downloaded weights
#
# Clients in the cluster call hocket:50051 or http://hocket:8000, with that key. NCCL never asks who is calling, so keep
# other pods out with a NetworkPolicy. It uses TCP on the pod network unless you add your cluster's RDMA devices to the
# limits below.
apiVersion: ray.io/v1
kind: RayJob # KubeRay runs the entrypoint on the head, once every pod is ready.
metadata:
  name: hocket
spec:
  entrypoint: hocket serve Qwen/Qwen3-235B-A22B --tp 8 --pp 2 --ray-address auto --host 0.0.0.0
  backoffLimit: 3 # A server that gives up is tried again on new pods.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0 # as in the image
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: &ray
        object-store-memory: "100000000" # hocket stores nothing there, and NCCL needs /dev/shm
      template:
        metadata:
          labels:
            app: hocket-server
        spec: &node
          terminationGracePeriodSeconds: 60
          containers:
            # No gRPC readiness probe: the server would wait for the pod, and the pod for the server.
            - name: ray
              image: example.com/hocket:latest # PLACEHOLDER
              env:
                - name: HOCKET_API_KEY
                  valueFrom:
                    secretKeyRef: {name: hocket, key: api-key}
                - {name: HF_HOME, value: /huggingface}
                - {name: TRITON_CACHE_DIR, value: /tmp/triton}
                # By default Ray kills a job 3 s after it has asked it to stop.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "45"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # By default Ray lowers its workers' priority, and can take their mapped weights for a leak.
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_memory_monitor_refresh_ms, value: "0"}
              lifecycle:
                # Kubernetes signals only Ray, which would take the server down with it. So the pod first asks a server
                # that is not draining yet to drain, and waits for hocket's processes to end.
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - >-
                        wget -q -T 2 -t 1 -O /dev/null http://127.0.0.1:8000/health && pkill -x hocket;
                        while pgrep '^(hocket$|ray::Hocket)' > /dev/null; do sleep 1; done
              securityContext:
                capabilities:
                  add: [IPC_LOCK] # RDMA pins more memory than a container may by default.
              resources:
                limits:
                  nvidia.com/gpu: 8 # the whole node, as ranks in different pods cannot map each other's memory
                  cpu: 32
                  memory: 256Gi
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
                - {name: huggingface, mountPath: /huggingface}
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 16Gi}
            - name: huggingface
              persistentVolumeClaim: {claimName: hocket-huggingface}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: *ray
        template:
          spec: *node
---
apiVersion: v1
kind: Service
metadata:
  name: hocket
spec:
  selector:
    app: hocket-server
  ports:
    - {name: grpc, port: 50051, targetPort: 50051}
    - {name: http, port: 8000, targetPort: 8000}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hocket-huggingface
spec:
  storageClassName: shared # PLACEHOLDER: a class that two nodes can write to at once
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 600Gi
