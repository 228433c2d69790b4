# Add to .gitlab-ci.yml
leakage:
  image: python:3.14
  timeout: 2h
  variables:
    HF_HUB_CACHE: $CI_PROJECT_DIR/.cache/huggingface
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH # fills the cache that merge requests start from
  cache:
    key: leakage-$CI_PROJECT_VISIBILITY-$CI_COMMIT_REF_SLUG
    fallback_keys: [leakage-$CI_PROJECT_VISIBILITY-$CI_DEFAULT_BRANCH]
    unprotect: true # otherwise a merge request cannot read a protected branch's cache
    paths: [.leakage_cache/, .cache/huggingface/]
    when: always
  script:
    - pip install -r requirements.txt
    # The cache holds vectors, so only a private project writes them to a cached path.
    - if [ "$CI_PROJECT_VISIBILITY" = private ]; then cache_dir=.leakage_cache; else cache_dir=$(mktemp -d); fi
    - pytest --junitxml=junit.xml --leakage-cache-dir="$cache_dir"
  artifacts:
    when: always
    expose_as: Leakage report
    paths: [leakage-report/]
    reports:
      junit: junit.xml
