# What the retrieval agent's tools use. Compare it with the contract by `validate --manifest`.
version: 1
agent: retrieval-agent
tools:
  - name: ask_model
    origins: [https://model.example.test/v1/messages]
    methods: [POST]
  - name: get_record
    origins: [https://api.example.test/v1/records/]
    methods: [GET]
  - name: search_documents
    origins: [https://search.corp.test]
    methods: [POST]
  - name: calculator
