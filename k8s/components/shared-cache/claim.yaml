apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: volery-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
