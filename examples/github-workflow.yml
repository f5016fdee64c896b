# A GitHub Actions workflow that fails unless an endpoint's output is watermarked on every request variant.
# Copy it to .github/workflows/, and define these in the repository's settings:
#   variable MARKPROBE_SOURCE   the pip requirement for markprobe, such as git+https://HOST/markprobe.git@COMMIT
#   variable ENDPOINT_URL       the base URL of an OpenAI-compatible API
#   variable MODEL_NAME         the model to audit
#   secret ENDPOINT_API_KEY     the endpoint's API key
name: Watermark gate

on:
  workflow_dispatch:
  schedule:
    - cron: "17 5 * * *"

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      ENDPOINT_URL: ${{ vars.ENDPOINT_URL }}
      MODEL_NAME: ${{ vars.MODEL_NAME }}
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install markprobe
        env:
          MARKPROBE_SOURCE: ${{ vars.MARKPROBE_SOURCE }}
        run: pip install "$MARKPROBE_SOURCE"
      # The exit code is 0 if the expectation is met, 3 if it is not, 4 if the result is inconclusive, and 1 on errors.
      - name: Audit the endpoint
        env:
          ENDPOINT_API_KEY: ${{ secrets.ENDPOINT_API_KEY }}
        run: >-
          markprobe coverage "openai/$MODEL_NAME" --base-url "$ENDPOINT_URL" --api-key-env ENDPOINT_API_KEY
          --variants stream,json --expect watermarked --max-requests 2000
          --html watermark.html --junit watermark.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: watermark-report
          path: |
            watermark.html
            watermark.xml
