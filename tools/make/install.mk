# Installing, and the packages.

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/.*DC_VERSION "\(.*\)"/\1/p' base/version.h)
SHARE = $(DESTDIR)$(PREFIX)/share

.PHONY: install uninstall dist deb wheel
install:
	+@$(SUBMAKE) all
	install -Dm755 $(BUILD)/detcheck "$(DESTDIR)$(PREFIX)/bin/detcheck"
	install -Dm644 packaging/detcheck.1 "$(SHARE)/man/man1/detcheck.1"
	install -Dm644 packaging/completion.bash "$(SHARE)/bash-completion/completions/detcheck"
	install -Dm644 packaging/completion.zsh "$(SHARE)/zsh/site-functions/_detcheck"
	install -Dm644 packaging/completion.fish "$(SHARE)/fish/vendor_completions.d/detcheck.fish"
	install -Dm644 -t "$(SHARE)/detcheck" packaging/scenario.schema.json
	install -Dm644 -t "$(SHARE)/detcheck/scenarios" scenarios/*
	install -Dm644 -t "$(SHARE)/detcheck/golden" golden/*
	install -Dm644 -t "$(SHARE)/doc/detcheck" README.md
	install -Dm644 -t "$(SHARE)/doc/detcheck/docs" docs/*
	install -Dm644 -t "$(DESTDIR)$(PREFIX)/include" probes/detcheck_trace.h

uninstall:
	rm -f "$(DESTDIR)$(PREFIX)/bin/detcheck" "$(DESTDIR)$(PREFIX)/include/detcheck_trace.h" \
		"$(SHARE)/man/man1/detcheck.1" "$(SHARE)/bash-completion/completions/detcheck" \
		"$(SHARE)/zsh/site-functions/_detcheck" "$(SHARE)/fish/vendor_completions.d/detcheck.fish"
	rm -rf "$(SHARE)/detcheck" "$(SHARE)/doc/detcheck"

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=detcheck-$(VERSION)/ --output=$(BUILD)/detcheck-$(VERSION).tar.gz HEAD

deb:
	@tools/packages.sh install build
	rm -rf $(BUILD)/deb
	+@$(SUBMAKE) install PREFIX=/usr DESTDIR=$(BUILD)/deb/debian/detcheck
	packaging/deb.sh $(BUILD) $(VERSION)

# pip calls packaging/hatch_build.py, which asks for the stripped program.
wheel:
	@tools/packages.sh install build python
	@tools/venv.sh $(VENV)
	+@$(SUBMAKE) all
	DETCHECK_BUILD=$(BUILD) $(VENV)/bin/pip wheel --no-deps --wheel-dir $(BUILD) .

$(BUILD)/stripped/detcheck: $(BUILD)/detcheck
	install -D --strip $< $@
