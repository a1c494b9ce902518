# make demo, dist, install, release, library, test, test-real, test-mcp, test-models, lint, bench or fuzz.

CARGO ?= cargo
TARGET ?= $(shell rustc -vV | sed -n 's/^host: //p')
PREFIX ?= $(if $(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)
FUZZ_SECONDS ?= 60

DIST := target/dist/heddle
# macOS has no static C library.
STATIC = $(if $(findstring linux,$(TARGET)),-C target-feature=+crt-static $(SMALL))
NO_UNWIND := -C link-arg=-Wl,-T,src/dist.ld,--no-eh-frame-hdr
NO_UNREACHABLE := -Clink-arg=-wrapper -Clink-arg=src/dist-link.sh
MAX_DIST_BYTES := 3000000
# On aarch64 the C start-up code refers to the unwind tables, so they must stay.
SMALL = $(if $(filter x86_64-%,$(TARGET)),$(NO_UNWIND) $(call probe_flags,$(NO_UNREACHABLE))) \
	$(call probe_flags,-Clink-arg=-Wl$(COMMA)--icf=all) $(call probe_flags,-Clink-arg=-zpack-relative-relocs)
# Returns the flags if a static program that is linked with them runs here. Not every linker folds
# equal functions, packed relocations need glibc 2.36, and -wrapper needs gcc and binutils.
probe_flags = $(shell exec 2>/dev/null; mkdir -p target && echo 'fn main() {}' | \
	rustc - --target $(TARGET) -Ctarget-feature=+crt-static $(1) -o target/probe && target/probe && echo $(1))
COMMA := ,
MANIFESTS := Cargo.toml $(wildcard fuzz/Cargo.toml)
PYTHON = $(shell git ls-files '*.py' tests/real/run)
PYTHON_SOURCE = $(filter-out tests/%,$(PYTHON))
SHARE = $(DESTDIR)$(PREFIX)/share
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
RELEASE = heddle-$(VERSION)-$(TARGET)

.PHONY: dist check-size demo install release library test test-real test-mcp test-models test-serve lint bench fuzz

# The static binary. Naming the target keeps these flags away from the build script.
dist:
	RUSTFLAGS="$(RUSTFLAGS) $(STATIC)" $(CARGO) build --release --locked --target $(TARGET) --target-dir target
	install -d $(dir $(DIST))
	install target/$(TARGET)/release/heddle $(DIST)

check-size: dist
	@size=$$(wc -c <$(DIST)); echo "$(DIST): $$size bytes, of at most $(MAX_DIST_BYTES)"; \
		test $$size -le $(MAX_DIST_BYTES)

# Packs a bundle and runs it, with no model and no network.
demo: dist
	$(DIST) bundle library/log-digest -o target/log-digest.heddle
	$(DIST) run target/log-digest.heddle --print report

test:
	$(CARGO) test --locked --no-fail-fast

# The library against llama-server, with MODEL=FILE.gguf.
test-real: dist
	tests/real/run $(DIST)

# The MCP client against servers made with the official SDKs, which it installs.
test-mcp: dist
	tests/mcp-sdk/run $(DIST)

# heddle serve against the official clients and promtool, which it installs.
test-serve: dist
	tests/serve-clients/run $(DIST)

# The model client against the official SDKs, which it installs, and against llama-server on PATH.
test-models: dist
	tests/model-sdk/run $(DIST)
	target/model-sdk/bin/pip install --quiet gguf numpy
	target/model-sdk/bin/python -B tests/real/protocols.py $(DIST)

bench: dist
	python3 tests/bench/run.py $(DIST)

# Each Python file is a program of its own, so mypy takes them one by one.
lint:
	for manifest in $(MANIFESTS); do \
		$(CARGO) fmt --manifest-path $$manifest --check && \
		$(CARGO) clippy --manifest-path $$manifest --locked --all-targets -- -D warnings || exit; \
	done
	$(if $(PYTHON),ruff check --no-cache $(PYTHON) && ruff format --no-cache --check $(PYTHON))
	for file in $(PYTHON_SOURCE); do mypy --strict --cache-dir target/mypy $$file || exit; done

# The binary, its man page and its completions, under PREFIX.
install: dist
	install -d "$(DESTDIR)$(PREFIX)/bin" "$(SHARE)/man/man1" "$(SHARE)/bash-completion/completions" \
		"$(SHARE)/zsh/site-functions" "$(SHARE)/fish/vendor_completions.d"
	install $(DIST) "$(DESTDIR)$(PREFIX)/bin/heddle"
	$(DIST) man > "$(SHARE)/man/man1/heddle.1"
	$(DIST) completions bash > "$(SHARE)/bash-completion/completions/heddle"
	$(DIST) completions zsh > "$(SHARE)/zsh/site-functions/_heddle"
	$(DIST) completions fish > "$(SHARE)/fish/vendor_completions.d/heddle.fish"

# An archive that unpacks over any prefix, and its checksum, in target/dist.
release:
	rm -rf target/dist/$(RELEASE)
	$(MAKE) install DESTDIR= PREFIX=target/dist/$(RELEASE)
	install -d target/dist/$(RELEASE)/share/doc/heddle
	install -m 644 LICENSE $(wildcard *.md) target/dist/$(RELEASE)/share/doc/heddle
	cp -R docs target/dist/$(RELEASE)/share/doc/heddle
	cd target/dist && chmod -R u=rwX,go=rX $(RELEASE) && \
		tar --owner=0 --group=0 --numeric-owner -czf $(RELEASE).tar.gz $(RELEASE) && rm -r $(RELEASE) && \
		$(if $(shell command -v sha256sum),sha256sum,shasum -a 256) heddle-$(VERSION)-*.tar.gz > SHA256SUMS

# Each entry as a bundle, for a mirror that HEDDLE_LIBRARY names.
library: dist
	install -d target/library
	for entry in library/*/; do \
		$(DIST) bundle $$entry -o target/library/$$(basename $$entry).heddle || exit; \
	done

# Each fuzz target, or those in FUZZ_TARGETS, for FUZZ_SECONDS.
fuzz:
	fuzz/run $(FUZZ_SECONDS) $(FUZZ_TARGETS)
