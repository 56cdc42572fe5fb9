# Each target installs what it lacks. ARGS goes to the scenario runner or the benchmark.
AS_ROOT = --config 'target."cfg(unix)".runner = "$(CURDIR)/scripts/as-root.sh"'
TARGET = $(abspath $(or $(CARGO_TARGET_DIR),target))
IMAGE = $(TARGET)/image

.PHONY: build setup demo cluster image cluster-images test-cluster test-release manifests test scenarios parity soak test-image test-package test-kernel test-upgrade test-neighbours bench bench-edge lint

build:
	scripts/setup.sh build
	cargo build --locked --release -p fairlead

setup:
	scripts/setup.sh build lab cluster chart old-nft ftp

demo:
	scripts/setup.sh build lab
	cargo build --locked --workspace
	scripts/as-root.sh "$(TARGET)/debug/demo"

manifests:
	scripts/setup.sh chart
	scripts/render-manifests.sh deploy

test: setup
	cargo build --locked --workspace
	LAB_SHORT=1 cargo test --locked --workspace $(AS_ROOT)

scenarios: setup
	cargo build --locked --workspace
	cargo test --locked --workspace $(AS_ROOT) --test scenarios -- $(ARGS)

parity:
	LAB_PROGRAM=kube-proxy $(MAKE) scenarios

soak: build
	LAB_SOAK=1 LAB_BINARY="$(TARGET)/release/fairlead" $(MAKE) scenarios \
		ARGS=endurance::,a_kill_at_any_moment,a_list_that_never_ends,maps_grow

# PROFILE=release builds the image as it ships.
image:
	scripts/setup.sh build image
	scripts/build-test-image.sh "$(IMAGE)"

test-image: image
	LAB_IMAGE="$(IMAGE)" $(MAKE) scenarios ARGS="$(or $(ARGS),image::)"

cluster-images: setup image
	scripts/setup.sh dns
	flock .lab scripts/unpack-neighbours.sh "$(CURDIR)/.lab/neighbours"
	cargo build --locked --workspace
	scripts/build-cluster-images.sh "$(IMAGE)" $(RELEASE)

cluster: cluster-images
	scripts/cluster.sh up

test-cluster: setup
	release=$$(scripts/build-release.sh) && $(MAKE) cluster-images RELEASE="$$release" && \
		LAB_IMAGE="$(IMAGE)" LAB_RELEASE="$$release/fairlead" scripts/as-root.sh "$(TARGET)/debug/cluster-tests" $(ARGS)

test-release:
	scripts/test-release.sh

test-package: setup
	scripts/test-package.sh

test-kernel:
	scripts/test-kernel.sh $(ARGS)

test-upgrade: setup
	release=$$(scripts/build-release.sh) && LAB_RELEASE="$$release/fairlead" $(MAKE) scenarios ARGS="$(or $(ARGS),upgrade::)"

test-neighbours: setup
	scripts/test-neighbours.sh $(ARGS)

bench: setup
	scripts/setup.sh bench
	cargo build --locked --release --workspace --bin fairlead --bin fairlead-bench
	scripts/as-root.sh "$(TARGET)/release/fairlead-bench" $(or $(ARGS),--page docs/performance.md)

bench-edge:
	$(MAKE) bench ARGS="--sizes --parts edge $(ARGS)"

lint:
	scripts/setup.sh build
	scripts/check-imports.sh
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
