      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
{% if builds and needs_tags %}
          fetch-depth: 0 # a package takes its version from the tags
{% endif %}
{% if has_submodules %}
          submodules: recursive
{% endif %}
      - name: Install repromatrix
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$INSTALL_FROM"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
