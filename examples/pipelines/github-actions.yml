# Copy to .github/workflows/ in this checkout. The role in LAUNCHER_ROLE needs launcher-policy.json,
# and must trust GitHub's OIDC provider. The other variables are those of docs/sagemaker.md.
name: Train
on:
  push:
    branches: [main]
permissions:
  id-token: write
  contents: read
jobs:
  train:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.LAUNCHER_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      # This returns once the pipeline has started, so no runner waits for the training.
      - run: >
          tapetrain pipeline --start --name on-push --image "$IMAGE" --role "$ROLE"
          --train "s3://$BUCKET/data/" --output "s3://$BUCKET/runs" --validation-split 0.1 --epochs 20
          --gate 'val_accuracy>=0.9' --register tapetrain
        env:
          IMAGE: ${{ vars.IMAGE }}
          ROLE: ${{ vars.ROLE }}
          BUCKET: ${{ vars.BUCKET }}
