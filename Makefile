# Each target first installs the Debian packages that it lacks.

TARGET := $(or $(CARGO_TARGET_DIR),target)
export PATH := $(PATH):/usr/sbin:/sbin

# On a busy host a QEMU guest now and then hangs as a whole, and the lab then exits with 124 or 125.
once_more_if_hung = $(1) || case $$? in 124 | 125) $(1) ;; *) exit 1 ;; esac
# Runs the first command in the background of the second, and fails if either does.
beside = $(1) & trap 'kill $$!' INT; $(2); status=$$?; wait $$! && exit $$status

.PHONY: build demo check test test-all lint check-crates oldest-rust
.PHONY: quick-test workspace-test workers-test debug-programs
.PHONY: lab lab-test lab-setup lab-programs bench deb rpm
.NOTPARALLEL:

build:
	scripts/install-deps build
	cargo build --release --locked --package ipoibd

demo: build
	scripts/install-deps demo
	$(TARGET)/release/ipoibd demo

# The tests often wait, so the lint runs in the time that they leave.
check:
	scripts/install-deps build lint test
	$(MAKE) debug-programs
	$(call beside,nice -n 19 $(MAKE) lint,$(MAKE) workspace-test)

# On a new machine check-crates compiles a tool for minutes, so it starts first and takes what time is left over.
test:
	scripts/install-deps build lint
	$(call beside,nice -n 19 $(MAKE) check-crates,$(MAKE) quick-test)

quick-test:
	scripts/install-deps build lint test lab
	$(call beside,tests/lab/iblab setup && scripts/unpack-lab-tools,$(MAKE) debug-programs)
	$(MAKE) check
	IPOIBD=$(TARGET)/debug/ipoibd tests/lab-suite/run $$(grep -v '^#' tests/lab-suite/quick)

test-all:
	scripts/install-deps build lint test deb rpm lab
	$(MAKE) debug-programs
	$(call beside,nice -n 19 $(MAKE) lab-programs check-crates oldest-rust,$(MAKE) lint workspace-test workers-test lab-setup)
	$(MAKE) lab-test

lint:
	scripts/install-deps build lint
	scripts/lint

check-crates:
	scripts/install-deps build lint
	scripts/check-crates rust-versions licences packages semver

oldest-rust:
	scripts/install-deps build
	scripts/check-crates oldest-rust

# Some of these make network namespaces, and so need root or a user namespace.
workspace-test:
	scripts/install-deps build test
	cargo test --workspace --locked

workers-test:
	scripts/install-deps build test
	for count in 2 4; do \
	    IPOIBD_WORKERS=$$count cargo test --workspace --locked --test e2e -- recovery:: chaos:: hostile:: || exit; \
	done

# A release build ends on one core, so the lab is set up meanwhile.
lab:
	scripts/install-deps build deb rpm lab
	$(call beside,$(MAKE) lab-setup,$(MAKE) lab-programs)
	$(MAKE) lab-test

# The suite's first tests mostly wait.
lab-test:
	$(call beside,tests/virtual-machine && { $(call once_more_if_hung,netlink/tests/in-lab); },tests/lab-suite/run)

lab-setup:
	tests/lab/iblab setup
	IBLAB_KERNEL=newest tests/lab/iblab setup
	scripts/unpack-lab-tools
	$(call once_more_if_hung,tests/lab/selftest.sh)

# With --tests, the programs have the features of the dependencies that the tests are built with.
debug-programs:
	cargo build --workspace --locked --tests --bin ipoibd --bin verbs-conformance --bin ipoibd-bench

lab-programs: debug-programs deb rpm
	rm -rf $(TARGET)/el8/upgrade
	RPM_RELEASE=2 packaging/build-rpm $(TARGET)/el8/ipoibd $(TARGET)/el8/upgrade

bench:
	bench/scripts/run

deb:
	scripts/install-deps build deb
	packaging/build-deb

rpm:
	scripts/install-deps build rpm
	packaging/build-rpm
