defaults:
  - /defaults/boosted@_here_
