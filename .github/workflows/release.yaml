name: Release
on:
  push:
    tags: ["v*.*.*"]

permissions:
  contents: write # for the GitHub release
  packages: write
  id-token: write # cosign signs as this workflow, with no key to keep

jobs:
  publish:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      # A repository variable: the host of the OCI registry to publish to.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the tag and name the image
        run: |
          version=${GITHUB_REF_NAME#v}
          grep --line-regexp --fixed-strings "version = \"$version\"" pyproject.toml
          grep --line-regexp --fixed-strings "appVersion: $version" charts/ray-lease-reaper/Chart.yaml
          home="${REGISTRY:?Set the repository variable REGISTRY}/${GITHUB_REPOSITORY_OWNER,,}"
          printf 'VERSION=%s\nHOME_IN_REGISTRY=%s\n' "$version" "$home" >>"$GITHUB_ENV"
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - uses: sigstore/cosign-installer@v3
      - uses: anchore/sbom-action/download-syft@v0
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ vars.REGISTRY_USER || github.actor }}
          password: ${{ secrets.REGISTRY_TOKEN || github.token }}
      - name: Publish the image
        run: |
          docker buildx build --push --platform linux/amd64,linux/arm64 \
            --metadata-file "$RUNNER_TEMP/image.json" --tag "$HOME_IN_REGISTRY/ray-lease-reaper:$VERSION" .
          digest=$(jq --raw-output '."containerimage.digest"' "$RUNNER_TEMP/image.json")
          echo "IMAGE=$HOME_IN_REGISTRY/ray-lease-reaper@$digest" >>"$GITHUB_ENV"
      - name: Build the wheel
        run: pipx run build --outdir dist
      - name: Sign the image, and attach its SBOM
        run: |
          syft "registry:$IMAGE" --output spdx-json=dist/image.spdx.json
          cosign sign --yes --recursive "$IMAGE"
          cosign attest --yes --type spdxjson --predicate dist/image.spdx.json "$IMAGE"
      - name: Publish the chart
        run: |
          sed --in-place "s|repository: ray-lease-reaper|repository: $HOME_IN_REGISTRY/ray-lease-reaper|" \
            charts/ray-lease-reaper/values.yaml
          helm package charts/ray-lease-reaper --version "$VERSION" --destination dist
          pushed=$(helm push "dist/ray-lease-reaper-$VERSION.tgz" "oci://$HOME_IN_REGISTRY/charts" 2>&1)
          cosign sign --yes "$HOME_IN_REGISTRY/charts/ray-lease-reaper@${pushed##*Digest: }"
      - name: Publish the wheel, the chart and the SBOM, each with its signature
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          for file in dist/*; do
            cosign sign-blob --yes --bundle "$file.sigstore.json" "$file"
          done
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "Image: $IMAGE" dist/*
