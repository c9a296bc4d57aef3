apiVersion: v1
kind: Service
metadata:
  name: skerry
spec:
  selector: {ray.io/cluster: skerry, ray.io/node-type: head}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
# gloo and NCCL take any port and ask for no token, so only the cluster's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: skerry
spec:
  podSelector:
    matchLabels: {ray.io/cluster: skerry}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: skerry}
    - ports: # the API, and Ray's metrics
        - port: 8470
        - port: 8080
