version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  ignore_only:
    # Internal messages carry no version in their package, and name streams by their content.
    PACKAGE_VERSION_SUFFIX: [protos/roost/internal]
    RPC_REQUEST_STANDARD_NAME: [protos/roost/internal]
    RPC_RESPONSE_STANDARD_NAME: [protos/roost/internal]
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/roost/internal]
    # Its codes are nested in Cause, which is prefix enough.
    ENUM_VALUE_PREFIX: [protos/roost/internal/causes.proto]
  except:
    - SERVICE_SUFFIX
breaking:
  use: [FILE]
  # These describe messages in flight, which no release has to read again. Reports are not among
  # them: a cluster that resumes reads those that were left in Redis.
  ignore:
    - protos/roost/internal/calls.proto
    - protos/roost/internal/notices.proto
    - protos/roost/internal/ray
    - protos/roost/internal/raylet.proto
