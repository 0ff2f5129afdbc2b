# KubeRay's own volery-serve-svc selects every pod, and is of no use here. These select the routers
# that can answer. In an upgrade that is both, from when the new one is ready until the old stops.
apiVersion: v1
kind: Service
metadata:
  name: volery-grpc
spec:
  selector: {app: volery, volery-role: router}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: v1
kind: Service
metadata:
  name: volery-http
spec:
  selector: {app: volery, volery-role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
