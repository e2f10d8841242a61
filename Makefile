# Each target first installs the Debian packages that it lacks.

TARGET := $(or $(CARGO_TARGET_DIR),target)
export PATH := $(PATH):/usr/sbin:/sbin

.PHONY: build demo test lint workspace-test lab bench deb
.NOTPARALLEL:

build:
	scripts/install-deps build
	cargo build --release --locked --package ipoibd

demo: build
	scripts/install-deps demo
	$(TARGET)/release/ipoibd demo

test: lint workspace-test lab

lint:
	scripts/install-deps build lint
	scripts/lint

# Some of these make network namespaces, and so need root or a user namespace.
workspace-test:
	scripts/install-deps build test
	cargo test --workspace --locked

lab: build
	scripts/install-deps lab
	cargo build --workspace --locked --bin verbs-conformance
	tests/lab/iblab setup
	scripts/unpack-lab-tools
	tests/virtual-machine
	netlink/tests/in-lab
	tests/lab-suite/run

bench:
	bench/run

deb:
	scripts/install-deps build deb
	packaging/build-deb
