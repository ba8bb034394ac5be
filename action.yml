name: ortrocm
description: Check that ONNX Runtime reaches this runner's AMD GPU, and that it answers rightly there.
branding:
  icon: cpu
  color: red

inputs:
  onnxruntime:
    description: >-
      pip's arguments for the ONNX Runtime that fits the runner's ROCm, split at white space.
      Leave it empty if the Python has one already.
    default: onnxruntime-migraphx
  python:
    description: >-
      The Python for which a new environment is made. Leave it empty to install into the one that
      `python` on the PATH belongs to.
    default: python3
  models:
    description: >-
      The ONNX files to verify, one path or glob pattern to a line. MODEL.npz beside MODEL.onnx
      holds its inputs; without one they are made up.
    default: ""
  cache:
    description: Whether to keep MIGraphX's compiled programs between jobs, "true" or "false".
    default: "true"
  cache-key:
    description: Jobs with the same text here share their compiled programs.
    default: ${{ github.job }} ${{ strategy.job-index }}

outputs:
  python:
    description: The Python that has ortrocm.
    value: ${{ steps.install.outputs.python }}

# An expression inside `run` would be pasted into the script, so inputs arrive as variables alone.
runs:
  using: composite
  steps:
    - name: Install ortrocm
      id: install
      shell: bash
      env:
        BASE_PYTHON: ${{ inputs.python }}
        ONNXRUNTIME: ${{ inputs.onnxruntime }}
        KEEP_CACHE: ${{ inputs.cache }}
        CACHE_KEY: ${{ inputs.cache-key }}
      run: |
        if [[ $KEEP_CACHE != true && $KEEP_CACHE != false ]]; then
          echo '::error::The input "cache" must be true or false.'
          exit 2
        fi
        if [[ -n $BASE_PYTHON ]]; then
          "$BASE_PYTHON" -m venv "$RUNNER_TEMP/ortrocm-venv"
          echo "$RUNNER_TEMP/ortrocm-venv/bin" >> "$GITHUB_PATH"
          PATH=$RUNNER_TEMP/ortrocm-venv/bin:$PATH
        fi
        python -m pip install "$GITHUB_ACTION_PATH" numpy onnx
        # These may name an index of AMD's, which has none of the packages above.
        read -r -d '' -a arguments <<< "$ONNXRUNTIME" || true
        if (( ${#arguments[@]} )); then
          python -m pip install "${arguments[@]}"
        fi
        echo "python=$(command -v python)" >> "$GITHUB_OUTPUT"
        # A cache's key may have no comma, and at most 512 characters.
        echo "key=ortrocm-$(sha256sum <<< "$CACHE_KEY" | cut -c -16)-" >> "$GITHUB_OUTPUT"

    - name: Choose the compile cache's folder
      if: inputs.cache == 'true'
      shell: bash
      run: |
        echo "ORTROCM_CACHE_DIR=$RUNNER_TEMP/ortrocm-cache" >> "$GITHUB_ENV"
        # Each job uploads the whole folder, and GitHub keeps 10 GB for a repository by default.
        echo "ORTROCM_CACHE_LIMIT=${ORTROCM_CACHE_LIMIT:-4GiB}" >> "$GITHUB_ENV"

    # A saved cache never changes, so each job restores the newest and saves another. A program's own
    # key has the GPU, MIGraphX and the model in it, so one that is restored is never the wrong one.
    - name: Keep the compile cache between jobs
      if: inputs.cache == 'true'
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/ortrocm-cache
        key: ${{ steps.install.outputs.key }}${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.install.outputs.key }}

    - name: Run the doctor
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
      run: |
        "$PYTHON" -m ortrocm doctor

    - name: Verify the models
      if: inputs.models != ''
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        MODELS: ${{ inputs.models }}
      run: |
        # The runner obeys lines of output that begin with "::", and a file's name could.
        token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
        echo "::stop-commands::$token"
        trap 'echo "::$token::"' EXIT
        shopt -s globstar
        failures=0
        while read -r pattern; do
          [[ -n $pattern ]] || continue
          if [[ -e $pattern ]]; then
            found=("$pattern")
          else
            IFS=
            # shellcheck disable=SC2206 # A pattern that matches nothing stays, and fails below.
            found=($pattern)
            unset IFS
          fi
          for model in "${found[@]}"; do
            inputs=()
            [[ ! -f ${model%.onnx}.npz ]] || inputs=("--inputs=${model%.onnx}.npz")
            "$PYTHON" -m ortrocm verify "${inputs[@]}" -- "$model" < /dev/null || failures=$((failures + 1))
          done
        done <<< "${MODELS//$'\r'/}"
        if (( failures )); then
          echo "$failures model(s) did not pass."
          exit 1
        fi
