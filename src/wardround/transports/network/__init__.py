"""The network transport: the file transport's messages, over NVFLARE's communication layer.

    run_site_worker ── CoordinatorClient ──(mutual TLS, one port)──► RequestHandler ── JobStore ── RoundScheduler

The scheduler posts a task; each site downloads the files that it names and uploads an update. All state is in the job
store, which is a directory, or in a site's ledger, so any process may be killed and restarted.
"""
