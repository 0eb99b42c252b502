-- A key's limits, as in proxy/live/rates.py. A claim is { id, key, rpm, tpm, max_inflight, tokens },
-- with 0 for no limit.

local MINUTE = 60000
local in_flight = key('in_flight')

local function drawn_by(claim)
  local stored = redis.call('HMGET', key('drawn', claim.key), 'at', 'requests', 'tokens', 'rpm', 'tpm')
  local minutes = math.max(0, now - (tonumber(stored[1]) or now)) / MINUTE
  local changed = tonumber(stored[4]) ~= claim.rpm or tonumber(stored[5]) ~= claim.tpm
  local function refilled(drawn, limit)
    drawn = math.min(tonumber(drawn) or 0, changed and limit or math.huge)
    return limit > 0 and math.max(0, drawn - minutes * limit) or 0
  end
  return refilled(stored[2], claim.rpm), refilled(stored[3], claim.tpm)
end

local function draw(claim, requests, tokens)
  if claim.rpm > 0 or claim.tpm > 0 then
    -- Kept until both buckets are full again, or for a year.
    local minutes = math.min(1 + (claim.tpm > 0 and tokens / claim.tpm or 0), 525600)
    local drawn = key('drawn', claim.key)
    redis.call('HSET', drawn, 'at', now, 'requests', requests, 'tokens', tokens, 'rpm', claim.rpm, 'tpm', claim.tpm)
    redis.call('PEXPIRE', drawn, math.ceil(minutes * MINUTE))
  end
end

local function obstacle(claim, requests, tokens)
  if claim.rpm > 0 and requests + 1 > claim.rpm then
    return 'rpm'
  elseif claim.tpm > 0 and tokens + math.min(claim.tokens, claim.tpm) > claim.tpm then
    return 'tpm'
  elseif claim.max_inflight > 0 and count(in_flight, claim.key) >= claim.max_inflight then
    return 'max_inflight'
  end
end

local function release_claim(holder, id)
  local key_id = pop(key('claims', holder), id)
  if key_id then
    add(in_flight, key_id, -1)
  end
  return key_id
end

function steps.put_claim(id, key_id)
  redis.call('HSET', key('claims', replica), id, cjson.encode(key_id))
  add(in_flight, key_id, 1)
end

function steps.admit(claim, caps)
  if opens_in() > 0 then
    return false
  end
  local balances, short = balances_of(caps)
  local requests, tokens = drawn_by(claim)
  local refused_by = not short and obstacle(claim, requests, tokens) or nil
  if not short and not refused_by then
    requests, tokens = requests + 1, tokens + claim.tokens
    draw(claim, requests, tokens)
    steps.put_claim(claim.id, claim.key)
  end
  return { balances = balances, left = { claim.rpm - requests, claim.tpm - tokens }, refused_by = refused_by }
end

function steps.settle(claim, used_tokens, caps, cost)
  if release_claim(replica, claim.id) and claim.tpm > 0 then
    local requests, tokens = drawn_by(claim)
    draw(claim, requests, math.max(0, tokens + used_tokens - claim.tokens))
  end
  release_hold(replica, claim.id)
  spend(caps, cost)
end

releasers[#releasers + 1] = function(holder)
  for _, id in ipairs(redis.call('HKEYS', key('claims', holder))) do
    release_claim(holder, id)
  end
end
