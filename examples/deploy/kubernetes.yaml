# One server on one GPU, from the Containerfile's image. It is checked against Kubernetes' schemas
# (`./run nox -s deploy`), but has never run on a cluster.
#
#   kubectl create secret generic ferrule --from-file=api-key
#   kubectl apply -f examples/deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ferrule
spec:
  replicas: 1
  strategy:
    type: Recreate  # the old pod holds the GPU and the volume
  selector:
    matchLabels: {app: ferrule}
  template:
    metadata:
      labels: {app: ferrule}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75  # longer than --shutdown-timeout
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: ferrule
          image: ferrule:0.1.0
          args: [Qwen/Qwen3-8B, --max-model-len=32K, --shutdown-timeout=60]
          env:
            - name: FERRULE_API_KEY
              valueFrom:
                secretKeyRef: {name: ferrule, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # 30 minutes, for the first download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:  # there is no liveness probe: a server whose engine dies exits
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/ferrule}
            - {name: shm, mountPath: /dev/shm}  # for NCCL, with several GPUs
      volumes:
        - name: home
          persistentVolumeClaim: {claimName: ferrule}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ferrule
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ferrule
spec:
  selector: {app: ferrule}
  ports:
    - {name: http, port: 8000, targetPort: http}
