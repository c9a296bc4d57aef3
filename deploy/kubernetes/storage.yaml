# Uploads, tokens, checkpoints and models. Every pod mounts it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: skerry-shared
spec:
  storageClassName: shared-files # yours: NFS, Lustre, CephFS or the like
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Ti}
---
# SKERRY_HOME. SQLite needs a block device.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: skerry-home
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
