# Three voters, and two kinds of client. It needs Kubernetes 1.31 or later. operating.md says why each setting is there.
#
# Put in your own images. `entente` needs only the command of that name on its PATH. The certificates are those of
# security.md, in two secrets:
#
#   kubectl create secret generic entente-voters --from-file=ca.crt \
#       --from-file=node-1.crt --from-file=node-1.key --from-file=node-2.crt --from-file=node-2.key \
#       --from-file=node-3.crt --from-file=node-3.key
#   kubectl create secret generic entente-client --from-file=ca.crt --from-file=client.crt --from-file=client.key

apiVersion: v1
kind: Service
metadata:
  name: entente
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: entente }
  ports:
    - { name: entente, port: 7001 }
    - { name: http, port: 7080 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: entente
spec:
  serviceName: entente
  replicas: 3
  ordinals: { start: 1 }
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: entente }
  template:
    metadata:
      labels: { app: entente }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app: entente }
      containers:
        - name: entente
          image: registry.example/entente:0.2.0
          command: [entente, serve, --listen=0.0.0.0:7001, --http=0.0.0.0:7080, --data=/var/lib/entente, --lease=3s]
          env:
            - name: ENTENTE_ID
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - name: ENTENTE_PEERS
              value: 1=entente-1.entente:7001,2=entente-2.entente:7001,3=entente-3.entente:7001
            - { name: ENTENTE_TLS_CA, value: /etc/entente/ca.crt }
            - { name: ENTENTE_TLS_CERT, value: /etc/entente/node-$(ENTENTE_ID).crt }
            - { name: ENTENTE_TLS_KEY, value: /etc/entente/node-$(ENTENTE_ID).key }
          ports:
            - { name: entente, containerPort: 7001 }
            - { name: http, containerPort: 7080 }
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
          # It answers once the data directory has been read, which takes a while if the store is large.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /live, port: http }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          volumeMounts:
            - { name: data, mountPath: /var/lib/entente }
            - { name: tls, mountPath: /etc/entente, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: entente-voters }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 16Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: entente
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: entente }
---
# Where clients find the cluster. The command reads these variables, and so can a service of your own.
apiVersion: v1
kind: ConfigMap
metadata:
  name: entente-client
data:
  ENTENTE_CONNECT: entente-1.entente:7001,entente-2.entente:7001,entente-3.entente:7001
  ENTENTE_TLS_CA: /etc/entente/ca.crt
  ENTENTE_TLS_CERT: /etc/entente/client.crt
  ENTENTE_TLS_KEY: /etc/entente/client.key
---
# A service that starts a `Node::client`. It has no volume, port or identity, so it can be autoscaled freely.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 10
  selector:
    matchLabels: { app: worker }
  template:
    metadata:
      labels: { app: worker }
    spec:
      containers:
        - name: worker
          image: registry.example/worker:1.0.0
          envFrom:
            - configMapRef: { name: entente-client }
          volumeMounts:
            - { name: tls, mountPath: /etc/entente, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: entente-client }
---
# A program in any language, of which two never run at once. Its image has the command too.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: report
spec:
  schedule: "0 3 * * *"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: OnFailure
          containers:
            - name: report
              image: registry.example/report:1.0.0
              command: [entente, lock, nightly-report, --wait=10m, --, /app/report]
              envFrom:
                - configMapRef: { name: entente-client }
              volumeMounts:
                - { name: tls, mountPath: /etc/entente, readOnly: true }
          volumes:
            - name: tls
              secret: { secretName: entente-client }
