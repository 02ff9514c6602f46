defaults:
  - /defaults/dpm@_here_
