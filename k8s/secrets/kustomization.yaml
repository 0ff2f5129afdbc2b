# Copy secrets.env.example to secrets.env, which git ignores, and fill it in.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
secretGenerator:
  - name: volery
    envs: [secrets.env]
    options: {disableNameSuffixHash: true}
