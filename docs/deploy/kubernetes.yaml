# First: kubectl create secret generic nebulajax --from-literal=api-key=SECRET
# For a card, build the image with CUDA, and add `nvidia.com/gpu: 1` to the limits.
apiVersion: apps/v1
kind: StatefulSet  # Each engine keeps its own cache, and has a name that a router can use.
metadata:
  name: nebulajax
spec:
  replicas: 1
  serviceName: nebulajax
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: nebulajax}
  template:
    metadata:
      labels: {app: nebulajax}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 60  # Longer than --drain_s.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nebulajax
          image: registry.example.com/nebulajax:latest  # Yours, from the Dockerfile.
          args: [HuggingFaceTB/SmolLM2-1.7B-Instruct, --log_format=json]
          env:
            - name: NEBULAJAX_API_KEY
              valueFrom:
                secretKeyRef: {name: nebulajax, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the model is downloaded and loaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /health, which fails while the engine restarts a worker by itself.
          livenessProbe:
            httpGet: {path: /version, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {cpu: "4", memory: 12Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 60Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: nebulajax
spec:
  clusterIP: None
  selector: {app: nebulajax}
  ports:
    - {name: http, port: 8000, targetPort: http}
