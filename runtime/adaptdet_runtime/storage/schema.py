"""The database's tables, as the migrations that create them. docs/database.md describes each table."""

APPLICATION_ID = 0x61646574  # "adet"

# The statements at index N migrate `user_version` N to N + 1. Never edit a released entry: append a new one.
MIGRATIONS: list[list[str]] = [
    [
        "CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
        """CREATE TABLE cameras (
            id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, width INTEGER, height INTEGER,
            next_track INTEGER NOT NULL DEFAULT 1
        )""",
        """CREATE TABLE shapes (
            id INTEGER PRIMARY KEY, camera_id INTEGER NOT NULL REFERENCES cameras, name TEXT NOT NULL,
            kind TEXT NOT NULL, definition TEXT, is_active INTEGER NOT NULL DEFAULT 0,
            is_imported INTEGER NOT NULL DEFAULT 0, revision INTEGER NOT NULL DEFAULT 0, recount_before INTEGER,
            UNIQUE (camera_id, name)
        )""",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY AUTOINCREMENT, camera TEXT NOT NULL, kind TEXT NOT NULL, line TEXT NOT NULL
        )""",
        "CREATE INDEX events_by_kind ON events (kind, id)",
        """CREATE TABLE counts (
            id INTEGER PRIMARY KEY AUTOINCREMENT, shape_id INTEGER NOT NULL REFERENCES shapes, time REAL NOT NULL,
            sign INTEGER NOT NULL, track INTEGER NOT NULL, dwell REAL NOT NULL
        )""",
        "CREATE INDEX counts_by_time ON counts (shape_id, time, sign, dwell, track)",
        "CREATE INDEX counts_by_track ON counts (shape_id, track)",
        "CREATE INDEX long_stays ON counts (shape_id, time) WHERE dwell > 900",
        """CREATE TABLE hours (
            start_time INTEGER PRIMARY KEY, end_time INTEGER NOT NULL, label TEXT NOT NULL,
            day_start_time INTEGER NOT NULL, day_label TEXT NOT NULL, csv_offset INTEGER
        )""",
        "CREATE INDEX hours_by_day ON hours (day_label)",
        """CREATE TABLE totals (
            period TEXT NOT NULL, shape_id INTEGER NOT NULL REFERENCES shapes, start_time INTEGER NOT NULL,
            label TEXT NOT NULL, revision INTEGER NOT NULL, positive_count INTEGER NOT NULL,
            negative_count INTEGER NOT NULL, dwell_seconds REAL NOT NULL, median_dwell REAL,
            observed_seconds REAL NOT NULL, occupied_seconds REAL NOT NULL, max_occupancy INTEGER NOT NULL,
            dwell_samples BLOB NOT NULL, PRIMARY KEY (period, shape_id, start_time)
        ) WITHOUT ROWID""",
        "CREATE INDEX totals_by_time ON totals (period, start_time)",
        "CREATE INDEX totals_by_revision ON totals (revision)",
        """CREATE TABLE intervals (
            id INTEGER PRIMARY KEY, camera_id INTEGER NOT NULL REFERENCES cameras, origin TEXT NOT NULL,
            start_time REAL NOT NULL, end_time REAL NOT NULL
        )""",
        "CREATE INDEX intervals_by_time ON intervals (camera_id, end_time, start_time, origin)",
        "CREATE INDEX retracked_intervals ON intervals (camera_id) WHERE origin = 'retracked'",
        """CREATE TABLE segments (
            camera_id INTEGER NOT NULL REFERENCES cameras, content_hash TEXT NOT NULL, head_hash TEXT NOT NULL,
            stated_time TEXT NOT NULL, start_time REAL NOT NULL, frame_count INTEGER, duration REAL,
            name TEXT NOT NULL, PRIMARY KEY (content_hash, camera_id, stated_time)
        ) WITHOUT ROWID""",
        "CREATE INDEX segments_by_head ON segments (head_hash)",
        """CREATE TABLE signatures (
            camera_id INTEGER NOT NULL REFERENCES cameras, time REAL NOT NULL, luma BLOB NOT NULL,
            PRIMARY KEY (camera_id, time)
        ) WITHOUT ROWID""",
        """CREATE TABLE trajectories (
            id INTEGER PRIMARY KEY, camera_id INTEGER NOT NULL REFERENCES cameras, track INTEGER NOT NULL,
            start_time REAL NOT NULL, is_provisional INTEGER NOT NULL, points BLOB NOT NULL
        )""",
        "CREATE INDEX trajectories_by_track ON trajectories (camera_id, track, start_time)",
        "CREATE INDEX trajectories_by_time ON trajectories (camera_id, start_time, track)",
        """CREATE TABLE heat_maps (
            camera_id INTEGER NOT NULL REFERENCES cameras, day_start_time INTEGER NOT NULL, seconds BLOB NOT NULL,
            PRIMARY KEY (camera_id, day_start_time)
        )""",
        """CREATE TABLE checkpoints (
            id INTEGER PRIMARY KEY AUTOINCREMENT, camera_id INTEGER NOT NULL REFERENCES cameras,
            end_time REAL NOT NULL, counter_time REAL NOT NULL, is_open INTEGER NOT NULL,
            is_segment_end INTEGER NOT NULL, width INTEGER NOT NULL, height INTEGER NOT NULL, anchor TEXT NOT NULL,
            tracks TEXT NOT NULL, state BLOB NOT NULL
        )""",
        "CREATE INDEX checkpoints_by_time ON checkpoints (camera_id, end_time)",
        "CREATE INDEX open_checkpoints ON checkpoints (camera_id) WHERE is_open",
    ]
]
