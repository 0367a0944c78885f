name: Release
on:
  push:
    tags: ["v*.*.*"]

permissions:
  contents: read
  packages: write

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
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ vars.REGISTRY_USER || github.actor }}
          password: ${{ secrets.REGISTRY_TOKEN || github.token }}
      - name: Publish the image
        run: >-
          docker buildx build --push --platform linux/amd64,linux/arm64
          --tag "$HOME_IN_REGISTRY/ray-lease-reaper:$VERSION" .
      - name: Publish the chart
        run: |
          sed --in-place "s|repository: ray-lease-reaper|repository: $HOME_IN_REGISTRY/ray-lease-reaper|" \
            charts/ray-lease-reaper/values.yaml
          helm package charts/ray-lease-reaper --version "$VERSION"
          helm push "ray-lease-reaper-$VERSION.tgz" "oci://$HOME_IN_REGISTRY/charts"
