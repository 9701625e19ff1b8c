# docs/deploying.md has the steps: push the image, make the Secrets, migrate, then apply this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [configmap.yaml, deployment.yaml, service.yaml]
images:
  - name: idempotency-proxy
    newName: registry.example.com/idempotency-proxy
    newTag: 3.0.0
